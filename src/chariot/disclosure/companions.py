"""Disclosure control of an optional analysis that uses the same patients as the main study.

Each analysis has its own release. A count that the main release hides could otherwise be derived
by subtraction between the releases.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from chariot.analyses.descriptive_statistics import count_levels_by_part
from chariot.cohort.patients import format_group_label
from chariot.cohort.prepared import PreparedCohort
from chariot.cohort.split import list_split_columns, split_patients
from chariot.disclosure.horizons import list_uncensored_horizons
from chariot.disclosure.secondary import withhold_matching_rows
from chariot.stats.arrays import BoolArray
from chariot.study import StudyConfig
from chariot.study.base import to_horizon_days
from chariot.tables import ResultTables

SOURCE_SECTIONS = ("data", "synthetic", "extraction", "by")


def shares_main_cohort(study: StudyConfig, main_study: StudyConfig) -> bool:
    """Return whether `study` analyses the same patients as `main_study`, in the same groups."""
    return all(
        getattr(study, section) == getattr(main_study, section) for section in SOURCE_SECTIONS
    )


def iter_level_counts_by_split(
    groups: Sequence[PreparedCohort], study: StudyConfig, main_study: StudyConfig
) -> Iterator[pd.DataFrame]:
    """Yield the patient counts by variable, level and part, for each of `groups`, such as women.

    A part is a combination of development or validation in `study` and in `main_study`. Subtracting
    one release's baseline characteristics from another's can give any part's counts.
    """
    for name, prepared in zip(study.groups, groups, strict=False):
        is_own_validation = _select_validation_rows(prepared, study)
        is_main_validation = _select_validation_rows(prepared, main_study)
        part_codes = 2 * is_own_validation + is_main_validation  # one code for each combination
        counts = count_levels_by_part(prepared, part_codes, study, name)
        yield counts.assign(group=format_group_label(study, name))


def protect_main_horizons(
    results: ResultTables,
    groups: Sequence[PreparedCohort],
    study: StudyConfig,
    main_study: StudyConfig,
) -> ResultTables:
    """Withhold a horizon's results if few events separate it from a horizon of another release.

    If nobody is censored before two horizons, the results reveal the exact event count by each, and
    so the count between them. `groups` has one cohort for each patient group, such as women.
    """
    own_horizons = {
        years for frame in results.values() if "years" in frame for years in frame["years"].dropna()
    }
    main_horizons = set(main_study.validation.years)
    for name, prepared in zip(study.groups, groups, strict=False):
        for years in sorted(own_horizons):
            # The main release withholds the shorter of two close horizons, and its total event
            # count if that is close to a horizon's. An infinite horizon stands for that total.
            other_horizons = (
                [other for other in own_horizons | main_horizons if other > years]
                if years in main_horizons
                else [*own_horizons, *main_horizons, np.inf]
            )
            counts = _iter_events_between(prepared, study, years, other_horizons)
            if any(0 < count < study.disclosure.threshold for count in counts):
                label = format_group_label(study, name)
                results = results | withhold_matching_rows(results, group=label, years=years)
    return results


def _iter_events_between(
    prepared: PreparedCohort, study: StudyConfig, years: float, other_horizons: list[float]
) -> Iterator[int]:
    """Yield the number of events between the horizon `years` and each of `other_horizons`.

    Each pair of horizons has one count for the whole cohort and one for its validation set. A pair
    is skipped if a patient is censored before either finite horizon, since the results then reveal
    no exact count.
    """
    patients = prepared.read_columns(["time", "event"])
    first_censoring_day = patients.loc[patients["event"].eq(0), "time"].min()
    for other_years in other_horizons:
        start, end = sorted(
            to_horizon_days(value) if np.isfinite(value) else value
            for value in (years, other_years)
        )
        last_finite_day = end if np.isfinite(end) else start
        if not first_censoring_day < last_finite_day:  # also true if nobody is censored at all
            is_between = patients["event"].eq(1) & patients["time"].between(start, end, "right")
            yield is_between.sum()
            yield is_between[_select_validation_rows(prepared, study)].sum()


def protect_validation_size(
    results: ResultTables, groups: Sequence[PreparedCohort], study: StudyConfig
) -> ResultTables:
    """Withhold a horizon's results if they reveal that a few validation patients were left out.

    With no censoring, an observed risk reveals its exact denominator. The lifetime model, for
    example, leaves out the patients who would pass its oldest age before the horizon.
    """
    horizons = list_uncensored_horizons(results)
    for name, prepared in zip(study.groups, groups, strict=False):
        label = format_group_label(study, name)
        if (rows := horizons[horizons["group"] == label]).empty:
            continue
        known_sizes = np.append(rows["patients"], _select_validation_rows(prepared, study).sum())
        for years, patient_count in zip(rows["years"], rows["patients"], strict=True):
            omitted_counts = known_sizes - patient_count
            if any((omitted_counts > 0) & (omitted_counts < study.disclosure.threshold)):
                results = results | withhold_matching_rows(results, group=label, years=years)
    return results


def _select_validation_rows(prepared: PreparedCohort, study: StudyConfig) -> BoolArray:
    """Return the mask of held-out patients, which is all False if the design holds none out."""
    return ~split_patients(prepared.read_columns(list_split_columns(study)), study).is_development
