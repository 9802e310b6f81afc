"""Treating an output as out of date when Snakemake has no record of how it was made.

The records are in `.snakemake/`, which a copy of a study directory may omit. Snakemake would then
compare only modification times, and report results as current whatever the data and settings.
"""

from functools import wraps

from snakemake.jobs import Reason


def rerun_jobs_without_metadata() -> None:
    """Patch Snakemake to rerun a job if it has no record (metadata) of how its output was made.

    Snakemake runs a job if its `Reason` object is true. It has no option for this behaviour.
    """
    has_other_reason = Reason.__bool__

    @wraps(has_other_reason)
    def has_reason(reason: Reason) -> bool:
        """Return whether a job must run: for Snakemake's usual reasons, or for missing metadata."""
        return has_other_reason(reason) or (reason.no_metadata and not reason.finished)

    Reason.__bool__ = has_reason
