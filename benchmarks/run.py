"""Run benchmarks one after another, on a machine that is otherwise idle.

make bench [WORK="estimators paper_size ..."]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = "sensitivity simulation scores uncertainty competing_risks learners lifetime"
BENCHMARKS = {
    "estimators": "estimators.py {}",
    "ordinary": "cox_fits.py {}",
    "extraction": "extraction.py",
    "paper_size": "paper_size.py {}",
    "default": "study.py {} default small",
    "prediction": "prediction.py {}/study_default/results/release/model.json",  # after `default`
    "validation": "cross_validation.py",
    # These are slower, and run only when named.
    "awkward": "edge_cases.py",
    "generator": "synthetic.py",
    "scaling": "study.py {} records_small records",
    "paper": "study.py {} paper",
    "targets": "study.py {} " + TARGETS,
    # After `targets`, which makes its model.
    "lifetime": "prediction.py {}/study_lifetime/results/release/lifetime/model.json",
}
DEFAULT_BENCHMARKS = [
    "estimators",
    "ordinary",
    "extraction",
    "paper_size",
    "default",
    "prediction",
    "validation",
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"Unknown benchmarks: {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    with tempfile.TemporaryDirectory() as directory:
        has_failed = False
        for name in sys.argv[1:] or DEFAULT_BENCHMARKS:
            script, *arguments = (word.format(directory) for word in BENCHMARKS[name].split())
            print(f"\n## {name}", flush=True)
            has_failed |= (
                subprocess.call([sys.executable, Path(__file__).with_name(script), *arguments]) != 0
            )
    sys.exit(has_failed)
