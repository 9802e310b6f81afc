"""The progress messages and final summary that a run prints."""

import re
from pathlib import Path

from chariot.workflow.messages import ProgressEstimator


def test_remaining_time_is_estimated_from_completed_jobs():
    """Snakemake's job counts include "all" and "total", which do no work, so five jobs count."""
    estimator = ProgressEstimator({"prepare_cohort": 1, "fit_model": 4, "all": 1, "total": 6})
    assert estimator.record_start(job_id=1, rule="prepare_cohort", timestamp=100).endswith(
        "0 of 5 jobs done"
    )
    estimator.record_finish(job_id=1, timestamp=160)
    line = " ".join(estimator.record_start(job_id=2, rule="fit_model", timestamp=160).split())
    # One job took 60 s, and the other four are expected to take as long each.
    assert line == "0:01:00 Fit model 1 of 5 jobs done, about 4 min left"
    # A further job of the same rule within the logging interval prints nothing.
    assert estimator.record_start(job_id=3, rule="fit_model", timestamp=161) is None


def test_run_prints_progress_and_summary_and_logs_job_details(small_study):
    """The terminal shows progress and results; Snakemake's job details go only to the log file."""
    process = small_study.first_run
    assert "Fit model" in process.stderr
    assert " left" in process.stderr  # the estimated time remaining
    # Snakemake starts each job's details with "localrule".
    assert "localrule" not in process.stdout + process.stderr
    assert "Harrell's C" in process.stdout
    assert process.stdout.rstrip().endswith(f"The report is {small_study.release / 'report.html'}")
    (log_path,) = re.findall(r"^The full log is (.+)", process.stderr, re.MULTILINE)
    assert "localrule fit_model" in Path(log_path).read_text()
