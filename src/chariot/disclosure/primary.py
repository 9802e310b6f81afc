"""Disclosure control of every published table: suppressing small counts and rounding the rest."""

from collections.abc import Callable

import pandas as pd

from chariot.study.analysis import DisclosureConfig
from chariot.tables import TableSchema

SPARSE_NOTE = "withheld: it rests on too few patients or events"


def suppress_and_round_counts(counts: pd.Series, config: DisclosureConfig) -> pd.Series:
    """Set counts under the threshold to NaN, and round the rest to a multiple of `rounding`.

    Zero is suppressed too, so that an empty cell cannot be distinguished from a small one.
    """
    counts = counts.astype(float)
    rounded = ((counts + config.rounding / 2) // config.rounding).clip(lower=1) * config.rounding
    return rounded.where(counts >= config.threshold)


def suppress_and_round(
    summary: pd.DataFrame,
    table: TableSchema,
    config: DisclosureConfig,
    add_derived_columns: Callable[[pd.DataFrame], pd.DataFrame] | None = None,
) -> pd.DataFrame:
    """Return `summary` with small counts suppressed, as in `<10`, and all other counts rounded.

    A count is small if it is under `config.threshold`. There are two kinds of count column:

    - Displayed columns are listed in `table.counts`. A small count suppresses its row's estimates.
    - Internal columns, such as the events behind a coefficient, are never published. For each,
      `table.suppression_rules` states what a small count suppresses: the whole "row", all
      "estimates", or a tuple of named columns.

    `add_derived_columns` computes further estimates, such as percentages, before rounding.
    """
    summary = summary.reset_index(drop=True)
    extended_summary = add_derived_columns(summary.copy()) if add_derived_columns else summary
    table.select_columns(extended_summary, with_internal=True)  # raises if a column is missing
    derived_columns = [name for name in extended_summary if name not in (*summary, *table.columns)]
    frame = extended_summary[
        [name for name in extended_summary if name in (*table.columns, *derived_columns)]
    ]
    estimates = [*table.estimates, *derived_columns]
    exact_counts = frame[list(table.counts)].astype(float)
    is_displayed_count_small = exact_counts < config.threshold
    has_small_displayed_count = is_displayed_count_small.any(axis="columns")
    frame = frame.assign(
        **{name: frame[name].mask(has_small_displayed_count) for name in estimates}
    )
    is_row_retained = pd.Series(True, frame.index)
    for internal_column, rule in table.suppression_rules.items():
        is_internal_count_small = extended_summary[internal_column].astype(float) < config.threshold
        if rule == "row":
            is_row_retained &= ~is_internal_count_small
            continue
        suppressed_columns = estimates if rule == "estimates" else rule
        for name in suppressed_columns:
            frame[name] = frame[name].mask(is_internal_count_small)
        # Explain the blank estimates, unless a displayed "<10" already does.
        if rule == "estimates" and "note" in frame:
            frame["note"] = (
                frame["note"]
                .astype(object)
                .mask(is_internal_count_small & ~has_small_displayed_count, SPARSE_NOTE)
            )
    for name in table.counts:
        text = suppress_and_round_counts(exact_counts[name], config).map(
            "{:.0f}".format, na_action="ignore"
        )
        frame[name] = text.astype(object).mask(
            is_displayed_count_small[name], f"<{config.threshold}"
        )
    return frame[is_row_retained].reset_index(drop=True)
