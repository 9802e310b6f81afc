"""The exception for invalid user input, and the reporting of several errors at once."""

from dataclasses import dataclass, field


class InputError(ValueError):
    """An invalid file, table or setting. Commands show the message without a traceback.

    A message about a cohort never contains a patient's identifier or values.
    """


def raise_if_errors(errors: list[str]) -> None:
    """Raise one `InputError` that lists all of `errors`, unless the list is empty."""
    if errors:
        raise InputError(format_errors(errors))


def format_errors(errors: list[str]) -> str:
    """Return a single error unchanged, or several as a bulleted list."""
    if len(errors) == 1:
        return errors[0]
    return "\n- ".join([f"{len(errors)} problems:", *errors])


@dataclass
class CheckResult:
    """Errors, each of which would stop a run, and informational notes."""

    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
