"""Published patient counts by level must not reveal a count that disclosure control hides."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import add_outcome, develop_model, read_released_table, simulate_cohort

import chariot
from chariot.analyses import schemas
from chariot.disclosure.control import apply_disclosure_control
from chariot.disclosure.rare_levels import RareLevels
from chariot.disclosure.secondary import SECONDARY_NOTE


def simulate_patients(censoring_years=(5.5, 9)):
    """Simulate 800 patients whose hazard depends on age, but not on `stage` or `marker`."""
    rng = np.random.default_rng(0)
    row_count = 800
    predictors = pd.DataFrame(
        {
            "age": rng.uniform(40, 80, row_count).round(1),
            "stage": rng.choice(list("ABCD"), row_count, p=[0.4, 0.3, 0.2, 0.1]),
            "marker": rng.binomial(1, 0.15, row_count),
        }
    )
    return add_outcome(
        predictors, 0.08 * np.exp(0.04 * (predictors.age - 60)), rng, censoring_years
    )


def limit_events(patients, mask, event_count):
    """Keep the first `event_count` events among the patients in `mask`, and censor the rest."""
    patients.loc[patients.index[mask & (patients.event == 1)][event_count:], "event"] = 0


def protect_results(results, is_companion=False):
    """Return the tables of `results` after disclosure control.

    With `is_companion`, mimic a secondary analysis of the same cohort, which publishes the table of
    baseline characteristics but no model.
    """
    tables = results._all_tables
    models = results._models
    if is_companion:
        tables = {schemas.CHARACTERISTICS: tables[schemas.CHARACTERISTICS]}
        models = {}
    groups = results._cohorts
    return apply_disclosure_control(tables, models, groups, results.study, RareLevels({}))[0]


def list_suppressed_levels(tables):
    """Return the levels of `stage` and `marker` whose patient counts are suppressed (NaN)."""
    sizes = tables[schemas.CHARACTERISTICS].query("variable in ('stage', 'marker')")
    return set(sizes.level[sizes.patients.isna()])


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["stage == 'D'"], {"C", "D"}),
        (["marker == 1"], {"yes", "no"}),
        (["stage == 'D' and marker == 0", "stage == 'C'"], set()),
    ],
)
def test_level_sizes_are_suppressed_if_sparse_levels_total_few_events(conditions, expected):
    """Each level in `conditions` gets 6 events, under the disclosure threshold of 10.

    `expected` has the levels whose patient counts are suppressed. Marker 1 is labelled "yes".

    - With one such level, its size and the overall mean risk would reveal its event count. Its size
      is suppressed, as is the next smallest level's, to prevent subtraction from the total.
    - With two such levels, only their total of 12 events is derivable, so nothing is suppressed.

    `is_companion` repeats the check for a secondary analysis of the same cohort.
    """
    patients = simulate_patients()
    # All of stage D's events are thus in patients with marker 0.
    limit_events(patients, patients.eval("stage == 'D' and marker == 1"), event_count=0)
    for condition in conditions:
        limit_events(patients, patients.eval(condition), event_count=6)
    results = develop_model(patients, "age + stage + marker")
    assert list_suppressed_levels(protect_results(results)) == expected
    assert list_suppressed_levels(protect_results(results, is_companion=True)) == expected


def test_main_and_companion_analyses_suppress_the_same_next_smallest_level():
    """Stage E has 5 patients, so the next smallest level, "missing" (30), is suppressed too.

    A secondary (companion) analysis of the cohort must choose the same level, although only the
    main analysis has a model with an interaction.
    """
    patients = simulate_patients()
    patients.loc[:4, "stage"] = "E"
    patients.loc[5:34, "stage"] = None
    results = develop_model(patients, "age + stage * marker", imputation={"chains": 2})
    assert "missing" in list_suppressed_levels(protect_results(results))
    assert "missing" in list_suppressed_levels(protect_results(results, is_companion=True))


@pytest.mark.parametrize(("late_event_count", "is_withheld"), [(4, True), (0, False)])
def test_companion_analysis_withholds_total_events_if_few_follow_the_horizon(
    late_event_count, is_withheld
):
    """A secondary (companion) analysis withholds the total event count if 1 to 9 events are late.

    Late means after 5 years (1,826 days). Nobody is censored earlier, so the main analysis reveals
    the exact count up to then, and subtraction would give the rest.
    """
    patients = simulate_patients()
    limit_events(patients, patients.time > 1826, late_event_count)
    tables = protect_results(develop_model(patients, "age"), is_companion=True)
    outcomes = tables[schemas.CHARACTERISTICS].query("variable == 'Outcome'")
    assert outcomes.patients.isna().all() == is_withheld


@pytest.mark.parametrize(
    ("missing_count", "censoring_years", "is_withheld"),
    [(4, (5.5, 9), True), (4, (2, 9), False), (30, (5.5, 9), False)],
)
def test_imputed_subgroup_sizes_do_not_give_missing_count(
    missing_count, censoring_years, is_withheld
):
    """A subgroup's results are withheld if they would reveal that under 10 values were imputed.

    The number imputed is the subgroup's size after imputation minus its size before. The observed
    risk reveals the exact size after imputation only if nobody is censored before the 5-year
    horizon. `censoring_years` is the range of the censoring times.
    """
    patients = simulate_patients(censoring_years)
    patients["marker"] = patients.marker.mask(patients.index < missing_count)
    results = develop_model(
        patients,
        "age + marker",
        imputation={"chains": 2, "iterations": 2},
        validation={"years": [5], "subgroups": [{"by": "marker"}]},
    )
    subgroups = protect_results(results)[schemas.SUBGROUP_PERFORMANCE]
    row = subgroups.query("level == 'no' and measure == 'observed'")
    assert (row[["patients", "estimate"]].isna() == is_withheld).all(axis=None)


@pytest.mark.parametrize(("carrier_count", "is_withheld"), [(3, True), (40, False)])
def test_external_mean_risk_is_withheld_if_it_reveals_a_rare_level(
    tmp_path, carrier_count, is_withheld
):
    """A published model with only two predictors is validated in a cohort with few carriers.

    A reader could solve for the number of carriers from the mean predicted risk. If that number is
    under 10, every result that gives the mean is withheld. Other results are still published.
    """
    patients = simulate_cohort()
    row_numbers = np.arange(len(patients))
    model = develop_model(patients.assign(carrier=row_numbers % 2), "age + carrier").model
    new_patients = patients.assign(carrier=row_numbers < carrier_count)
    chariot.validate(model, new_patients, years=5, external={"may_overlap": False}).release(
        tmp_path
    )
    estimates = read_released_table(tmp_path, "performance").set_index("key").estimate
    assert estimates[["mean_risk", "observed_over_expected"]].isna().all() == is_withheld
    assert (tmp_path / "tables/calibration_groups.csv").exists() != is_withheld
    assert estimates[["observed", "harrell_c"]].notna().all()


@pytest.mark.parametrize(
    ("formula", "expected_withheld"),
    [("age + carrier", {"mean_risk"}), ("carrier", {"mean_risk", "scaled_brier", "slope"})],
)
def test_measures_are_withheld_if_they_reveal_a_level_size_in_the_validation_set(
    tmp_path, formula, expected_withheld
):
    """Carriers have enough events for a released coefficient, but only 4 are validated."""
    row_numbers = np.arange(1000)
    patients = simulate_cohort(len(row_numbers)).assign(
        entry=row_numbers, carrier=(row_numbers < 100) | (row_numbers >= 996)
    )
    split = {"design": "temporal", "by": "entry", "cut": 500}
    develop_model(patients, formula, split=split).release(tmp_path)
    table = read_released_table(tmp_path, "performance").set_index("key")
    table = table.loc[["mean_risk", "scaled_brier", "slope", "observed", "harrell_c"]]
    assert set(table.index[table.estimate.isna()]) == expected_withheld
    assert table.note["mean_risk"] == SECONDARY_NOTE
