"""The workflow's terminal messages: its progress, its findings and the causes of any failure."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from chariot.files import FINDINGS_FILENAME
from chariot.progress import LOG_INTERVAL_SECONDS, format_duration
from chariot.targets import TARGETS

# Relative duration of a rule's job; the default is 1. Elapsed time converts weights to seconds.
RULE_WEIGHTS = {
    **{"generate_delivery": 3, "scan_delivery": 2, "derive_cohort": 4},
    **{"impute": 3, "refit_bootstraps": 2, "refit_folds": 2, "release": 4, "release_study": 4},
}
TARGET_ONLY_RULES = {"total", "all", *TARGETS}


SNAKEMAKE_ADVICE = "For further error details see"
# Slurm reports a killed step in the job's log, and may give the job itself only the state FAILED.
SLURM_ERROR = re.compile(
    r"^(?:\[\S+\] )?(?:slurmstepd\S*: |srun: )?error: "
    r".*(?:oom.kill|Out Of Memory|CANCELLED|Exceeded).*",
    re.MULTILINE,
)
EXHAUSTED_RESOURCES = {
    "mem_mb": re.compile(r"OUT_OF_MEMORY|oom.kill|Out Of Memory|Exceeded .*memory"),
    "runtime": re.compile(r"TIMEOUT|TIME LIMIT"),
}


CAUSE_PATTERN = re.compile(
    r"^[\d :,-]+ (?:Error: (.*)|Failed\n.*\n([^\n]+)\n)\Z", re.MULTILINE | re.DOTALL
)


class ProgressEstimator:
    """Tracker of started and finished jobs that estimates the time remaining."""

    def __init__(self, jobs_by_rule: Mapping[str, int]) -> None:
        """Start from the number of jobs per Snakemake rule.

        `TARGET_ONLY_RULES` are left out, because they only request other rules' outputs.
        """
        self.job_counts = Counter(
            {rule: n for rule, n in jobs_by_rule.items() if rule not in TARGET_ONLY_RULES}
        )
        self.rule_by_job: dict[int, str] = {}
        self.finished_counts: Counter[str] = Counter()
        self.start_time = self.last_message_time = self.last_finish_time = 0.0

    def record_start(self, job_id: int, rule: str, timestamp: float) -> str | None:
        """Record a job's start, and return a progress line or None.

        A line is returned for a rule's first job, or `LOG_INTERVAL_SECONDS` after the last line.
        """
        self.start_time = self.start_time or timestamp
        is_new_rule = rule not in self.rule_by_job.values()
        self.rule_by_job[job_id] = rule
        if not is_new_rule and timestamp - self.last_message_time < LOG_INTERVAL_SECONDS:
            return None
        self.last_message_time = timestamp
        line = (
            f"{timedelta(seconds=int(timestamp - self.start_time))}  "
            f"{rule.replace('_', ' ').capitalize():<26}"
            f"{self.finished_counts.total()} of {self.job_counts.total()} jobs done"
        )
        return (
            f"{line}, about {format_duration(self._estimate_remaining_seconds())} left"
            if self.finished_counts
            else line
        )

    def record_finish(self, job_id: int, timestamp: float) -> None:
        """Count the job as finished, if its start was recorded, and store its finish time."""
        if job_id in self.rule_by_job:
            self.finished_counts[self.rule_by_job[job_id]] += 1
            self.last_finish_time = timestamp

    def _estimate_remaining_seconds(self) -> float:
        """Estimate the time left as elapsed time × pending work / finished work.

        Work is the number of jobs, weighted by the typical relative duration of each job's rule.
        """
        return (
            (self.last_finish_time - self.start_time)
            * _sum_job_weights(self.job_counts - self.finished_counts)
            / _sum_job_weights(self.finished_counts)
        )


def _sum_job_weights(jobs: Counter[str]) -> int:
    """Return the total relative duration of `jobs`, which counts the jobs of each rule."""
    return sum(RULE_WEIGHTS.get(rule, 1) * count for rule, count in jobs.items())


def describe_failure(rule: str, logs: Sequence[str], executor_message: str | None) -> str:
    """Return the message for a failed job: its logs, the cause, and any resource limit to raise.

    `executor_message` is None for a local job, which has already printed its error.
    """
    lines = [f"{rule} failed; its log is {', '.join(logs)}"]
    if executor_message:
        causes = [executor_message.partition(SNAKEMAKE_ADVICE)[0].strip()]
        for log in filter(Path.is_file, map(Path, logs)):
            causes += SLURM_ERROR.findall(log.read_text("utf-8", errors="replace"))
        lines += filter(None, causes)
        lines += [
            f"Raise its limit with --set-resources {rule}:{resource}=N"
            for resource, pattern in EXHAUSTED_RESOURCES.items()
            if any(map(pattern.search, causes))
        ]
    return "\n  ".join(lines)


def print_findings(jobs: Iterable[Any], full_logs: Iterable[str]) -> None:
    """Print the plain-text summary and path of each report that the Snakemake `jobs` wrote.

    Then print `full_logs`, the paths of the workflow's log files.
    """
    for report in sorted(Path(path) for job in jobs if (path := job.output.get("report"))):
        print("", report.with_name(FINDINGS_FILENAME).read_text("utf-8").rstrip(), sep="\n")
        print(f"\nThe report is {report.resolve()}", flush=True)
    _print_log_paths(full_logs)


def print_failures(log_directory: Path, start_time: float, full_logs: Iterable[str]) -> None:
    """Print the paths `full_logs`, and each distinct error in job logs newer than `start_time`."""
    _print_log_paths(full_logs)
    causes: dict[str, Path] = {}
    for log in sorted(log_directory.rglob("*.log")):
        if log.stat().st_mtime >= start_time and (
            match := CAUSE_PATTERN.search(log.read_text("utf-8"))
        ):
            # Group 1 is an input error's message, and group 2 is the last line of a traceback.
            causes.setdefault((match[1] or match[2]).strip(), log)
    for cause, log in causes.items():
        print(f"\nError: {cause}\n(from {log})", file=sys.stderr)


def _print_log_paths(full_logs: Iterable[str]) -> None:
    for log in full_logs:
        print(f"The full log is {log}", file=sys.stderr)
