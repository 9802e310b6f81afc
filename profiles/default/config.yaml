# A killed run resumes with the same command. chariot's own lock is released on exit.
rerun-incomplete: true
nolock: true
scheduler: greedy  # the default solves an integer program for each job
