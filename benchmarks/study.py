"""Time the whole workflow, and compare each rule's peak memory with its declared memory.

python benchmarks/study.py DIRECTORY [default] [small] [records_small] [records] [paper]
    [TARGET ...]

If RELEASED is the Python executable of another installation, `default` and `small` run there too.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from measurement import print_header, print_row

MEMORY_MB = 16_000
SHORT_RUN_CONFIG = {"imputation": {"chains": 2, "iterations": 2}, "bootstrap": {"samples": 4}}
RUN_CONFIGS = {
    "default": {},
    "small": {
        "data": {"patients": str(Path(__file__).parents[1] / "tests/stats/survival/patients.csv")},
        "by": [],
        "predictors": [
            *({"name": name, "type": "number"} for name in ("age", "sbp", "bmi")),
            {"name": "diabetes", "type": "category", "levels": ["none", "type2", "type1"]},
            {"name": "hypertension", "type": "flag"},
        ],
        "model": {
            "formula": "rcs(age, 3) + sbp + bmi + diabetes + hypertension",
            "calendar_time": None,
        },
        "imputation": {"auxiliary": ""},
        "validation": {"subgroups": []},
    },
    "records_small": SHORT_RUN_CONFIG,
    "records": {"synthetic": {"people": 2_000_000}, **SHORT_RUN_CONFIG},
    "paper": {"synthetic": {"people": 19_400_000, "write": "tables"}},
}
JOB_FINISHED_PATTERN = re.compile(r"Finished in ([\d.]+) s, using (\d+) MB of the (\d+) MB")


def run_study(name: str, directory: Path, python: str = sys.executable) -> tuple[float, float]:
    """Run the workflow; return its seconds, and the peak total memory of its processes in GB.

    `name` is a configuration in `RUN_CONFIGS`, or an optional analysis to run with default
    settings.
    """
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    (directory / "settings.yaml").write_text(yaml.safe_dump(RUN_CONFIGS.get(name, {})))
    command = [python, "-m", "chariot", "run", "all" if name in RUN_CONFIGS else name]
    command += ["--configfile", directory / "settings.yaml", "-d", directory]
    start_time = time.perf_counter()
    peak_bytes = 0
    with (directory / "console.txt").open("w") as console:
        workflow = psutil.Popen(
            [*command, "--resources", f"mem_mb={MEMORY_MB}"],
            stdout=console,
            stderr=subprocess.STDOUT,
        )
        while workflow.poll() is None:
            with suppress(psutil.Error):
                processes = [workflow, *workflow.children(recursive=True)]
                peak_bytes = max(
                    peak_bytes, sum(process.memory_info().rss for process in processes)
                )
            time.sleep(0.25)
    if workflow.returncode:
        sys.exit(f"The run failed; see {directory / 'console.txt'}")
    return time.perf_counter() - start_time, peak_bytes / 1e9


def print_rule_resources(log_directory: Path) -> None:
    """Print each Snakemake rule's job count, total seconds, and peak and declared memory."""
    jobs = defaultdict(list)
    for log in sorted(log_directory.rglob("*.log"), key=lambda path: path.stat().st_mtime):
        parts = log.relative_to(log_directory).with_suffix("").parts
        # The path is RULE/... for the main study. For a companion analysis, which is named on the
        # command line, it is ANALYSIS/.../RULE.
        rule = parts[-1] if parts[0] in sys.argv else parts[0]
        jobs[rule] += [
            tuple(map(float, match)) for match in JOB_FINISHED_PATTERN.findall(log.read_text())
        ]
    print_header("Rule", "Jobs", "Seconds in all", "Peak MB", "Declared MB")
    for rule, rule_jobs in jobs.items():
        # Each job is (seconds, used MB, declared MB). Report the memory of the job that used the
        # largest fraction of its declared memory.
        _, used_mb, declared_mb = max(rule_jobs, key=lambda job: job[1] / job[2])
        print_row(
            rule,
            len(rule_jobs),
            f"{sum(job[0] for job in rule_jobs):,.0f}",
            int(used_mb),
            int(declared_mb),
        )


if __name__ == "__main__":
    for name in sys.argv[2:] or ["default"]:
        study_directory = Path(sys.argv[1]) / f"study_{name}"
        seconds, peak = run_study(name, study_directory)
        print(f"\n{name}: {seconds:,.1f} s, {peak:.1f} GB")
        if name in ("default", "small") and (released_python := os.environ.get("RELEASED")):
            released_seconds, _ = run_study(
                name, study_directory.with_name(f"released_{name}"), released_python
            )
            print(
                f"{seconds / released_seconds:.2f} "
                f"of the other installation's {released_seconds:,.0f} s"
            )
        print_rule_resources(study_directory / "logs")
