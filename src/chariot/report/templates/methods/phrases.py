"""Phrases that the draft methods text shares: author prompts, and lists by patient group."""

from collections import defaultdict
from collections.abc import Mapping

import pandas as pd

from chariot.report.formatting import format_list


def format_author_prompt(instruction: str) -> str:
    """Format a placeholder for information that the manuscript's author must supply."""
    return f"[Author: {instruction}.]"


def join_sentences(*sentences: str) -> str:
    """Join the non-empty sentences with spaces."""
    return " ".join(filter(None, sentences))


def format_count(value: float) -> str:
    """Format a count for use in a sentence. NaN means that disclosure control suppressed it."""
    return "a suppressed number of" if pd.isna(value) else f"{value:,.0f}"


def format_by_group(phrases: Mapping[str, str]) -> str:
    """Return `52 (Women) and 53 (Men)`, or the phrase alone if there is one group."""
    has_multiple_groups = len(phrases) > 1
    return format_list(
        phrase + (f" ({group})" if has_multiple_groups else "") for group, phrase in phrases.items()
    )


def join_group_sentences(texts: Mapping[str, str]) -> str:
    """Join each group's text, prefixed by the group's name unless all texts are identical."""
    groups_by_text = defaultdict(list)
    for group, text in texts.items():
        groups_by_text[text].append(group)
    if len(groups_by_text) == 1:
        return next(iter(groups_by_text))
    return " ".join(
        f"{format_list(groups)}: {text}" for text, groups in groups_by_text.items() if text
    )


def format_patient_and_event_counts(table: pd.DataFrame) -> str:
    """Return `N patients with M events` for each group in `table`, as one phrase."""
    return format_by_group(
        {
            row.group: (
                f"{format_count(row.patients)} patients with {format_count(row.events)} events"
            )
            for row in table.itertuples()
        }
    )
