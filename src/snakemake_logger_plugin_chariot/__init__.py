"""Terminal output of `chariot run`. Snakemake resolves `--logger chariot` to this package."""

import sys
from logging import WARNING, LogRecord
from typing import Any

from snakemake.common import NOTHING_TO_BE_DONE_MSG
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from chariot.workflow.messages import ProgressEstimator, describe_failure

STARTUP_MESSAGE = "Assuming unrestricted shared filesystem"


class LogHandler(LogHandlerBase):
    """Handler that prints progress lines instead of job listings. The log file is unaffected."""

    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self.is_running = False
        self.progress = ProgressEstimator({})

    def emit(self, record: LogRecord) -> None:
        if line := self._format_event(record):
            print(line, file=sys.stderr, flush=True)

    def _format_event(self, record: Any) -> str | None:
        """Update progress from a Snakemake log record, and return the text to print, if any."""
        if self.common_settings.dryrun or self.common_settings.verbose:
            return self.format(record)
        match getattr(record, "event", None):
            case LogEvent.WORKFLOW_STARTED:
                self.is_running = True
            case LogEvent.RUN_INFO:
                self.progress = ProgressEstimator(record.stats)
            case LogEvent.JOB_INFO if record.log:  # rules that only request files have no log
                return self.progress.record_start(record.jobid, record.rule_name, record.created)
            case LogEvent.JOB_FINISHED:
                self.progress.record_finish(record.job_id, record.created)
            case LogEvent.JOB_ERROR:
                return describe_failure(record.rule_name, record.log, record.rule_msg)
            case _ if self._should_print(record):
                return self.format(record)
        return None

    def _should_print(self, record: LogRecord) -> bool:
        """Return whether to print a record that is not a job or workflow event.

        Warnings and errors are printed, except for Snakemake's report of a job's exit status. Once
        the workflow has started, the only other message printed is "Nothing to be done".
        """
        text = record.getMessage()
        if record.levelno >= WARNING:
            return "returned non-zero exit status 1." not in text  # the job printed its own error
        if self.is_running:
            return text == NOTHING_TO_BE_DONE_MSG
        # Before the workflow starts, print the output of options such as --list-rules.
        return not text.startswith(STARTUP_MESSAGE)
