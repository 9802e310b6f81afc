# chariot run --profile profiles/slurm
# Each rule declares its threads and memory. See docs/reference/performance.md.
executor: slurm
jobs: 100
latency-wait: 60  # seconds to wait for a job's output on a shared file system
default-resources:
  runtime: 720  # minutes
  # slurm_account: your_account
  # slurm_partition: your_partition
