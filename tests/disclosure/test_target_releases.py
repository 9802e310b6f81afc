"""Disclosure control: secondary analyses withhold from publication any count under 10."""

import json

import numpy as np
import pandas as pd
import pytest

from chariot.analyses.schemas import CHARACTERISTICS
from chariot.cohort.patients import Cohort
from chariot.disclosure.primary import suppress_and_round
from chariot.disclosure.rare_levels import RareLevels
from chariot.disclosure.secondary import protect_tables
from chariot.study.analysis import DisclosureConfig
from chariot.study.cohort import Predictor
from chariot.study.loading import load_study
from chariot.targets.competing_risks import development
from chariot.targets.competing_risks import figures as competing_figures
from chariot.targets.competing_risks import tables as competing_tables
from chariot.targets.competing_risks.report import _recompute_example_risk
from chariot.targets.competing_risks.settings import OutcomeSelectionConfig
from chariot.targets.competing_risks.validation import find_tenth_edges
from chariot.targets.learners.comparison import _compute_feature_profiles
from chariot.targets.learners.features import FeatureSet
from chariot.targets.learners.tables import PROFILES
from chariot.targets.lifetime.projection import count_smallest_difference
from chariot.targets.lifetime.tables import YEARS_GAINED
from chariot.targets.scores import tables as score_tables
from chariot.targets.scores.settings import SubpopulationConfig
from chariot.targets.scores.validation import serialize_filter
from chariot.targets.uncertainty.tables import CALIBRATION, TREND
from chariot.targets.uncertainty.trend import FollowUpEpisodes, estimate_secular_trend

DISCLOSURE_CONFIG = DisclosureConfig(threshold=10, rounding=10)


def release_table(summaries, table, derive_columns=None):
    """Apply disclosure control to the result tables `summaries`, and return one of them.

    `table` is its schema. `derive_columns` computes extra columns from the unrounded counts.
    """
    # Add, as empty strings, the row label columns that a test has omitted.
    summaries = {
        schema: frame.assign(**{name: "" for name in schema.labels if name not in frame})
        for schema, frame in summaries.items()
    }
    return suppress_and_round(
        protect_tables(summaries, DISCLOSURE_CONFIG.threshold, linked_masks={})[table],
        table,
        DISCLOSURE_CONFIG,
        derive_columns,
    )


def develop_trial(treated_event_days, death_days=(), is_extracted=False):
    """Return the result tables of a competing-risks model of a trial with 500 patients per arm.

    The only predictor is `treated`. The control arm has 120 events, and any competing deaths.
    `is_extracted` marks the data as health records, in which deaths are always recorded.
    """
    control_event_days = np.linspace(10, 1450, 120).astype(int)
    time = np.full(1000, 1600)
    event = np.zeros(1000, dtype=int)
    # Rows 0-499 are the control arm. Each tuple sets the times and status of the rows from `start`.
    # Status 1 is the outcome, and 2 is a competing death. Everyone else is censored on day 1,600.
    for start, days, status in (
        (0, control_event_days, 1),
        (200, death_days, 2),
        (500, treated_event_days, 1),
    ):
        time[start : start + len(days)], event[start : start + len(days)] = days, status
    patients = pd.DataFrame({"treated": np.repeat([0, 1], 500), "time": time, "event": event})
    study = load_study(
        {
            "data": {} if is_extracted else {"patients": "patients.csv"},
            "predictors": [{"name": "treated", "type": "flag"}],
            "model": {"formula": "treated"},
            "competing_risks": {
                "treatment": "treated",
                "candidates": "treated",
                "samples": 2,
                "folds": 2,
            },
        }
    )
    no_treatment_changes = pd.DataFrame({"row": np.array([], dtype=int)})
    cohort = Cohort(patients, no_treatment_changes)
    _, results = development._fit_and_validate(
        cohort, study, group="all", outcome=OutcomeSelectionConfig(), notes=[]
    )
    return results


@pytest.fixture(scope="module")
def sparse_trial():
    """Return the result tables of a trial whose treated arm has only 4 events."""
    return develop_trial([100, 500, 900, 1300])


@pytest.fixture(scope="module")
def late_trial():
    """Return the result tables of a trial with 4 treated events by 1 year, and 34 by 2 years."""
    return develop_trial([50, 100, 150, 200, *range(400, 700, 10)])


def test_baseline_hazard_and_coefficient_are_withheld_together(sparse_trial, late_trial):
    """The treated arm has 4 events in `sparse_trial`, and 34 in `late_trial`.

    With under 10 events, the treatment coefficient is withheld from publication. So is the baseline
    hazard, which reveals the control arm's event count and so, by subtraction, the treated arm's.
    """
    for summaries, is_withheld in ((sparse_trial, True), (late_trial, False)):
        coefficients = release_table(summaries, competing_tables.COEFFICIENTS)
        hazards = release_table(summaries, competing_tables.BASELINE_HAZARDS)
        assert coefficients.coefficient.isna().tolist() == [is_withheld]
        assert len(hazards) > 12
        assert (hazards[["outcome_hazard", "example_risk"]].isna() == is_withheld).all(axis=None)


def test_incidence_curves_start_once_each_arm_has_enough_events(sparse_trial, late_trial):
    """A published curve starts once both arms have 10 events.

    The treated arm reaches 10 by 1.5 years in `late_trial`, and never in `sparse_trial`.
    """
    assert late_trial[competing_tables.INCIDENCE_CURVES].year.min() == 0.5
    assert release_table(late_trial, competing_tables.INCIDENCE_CURVES).year.min() == 1.5
    assert release_table(sparse_trial, competing_tables.INCIDENCE_CURVES).empty


def test_risk_groups_of_discrete_model_do_not_reveal_arm_risk(late_trial):
    """With treatment as the only predictor, each risk group is a trial arm.

    The treated arm has only 4 events by 1 year, so that horizon's risks are not published.
    """
    groups = release_table(late_trial, competing_tables.RISK_GROUPS)
    assert set(groups.years) - set(groups.dropna(subset="predicted").years) == {1}


@pytest.mark.parametrize(("death_count", "is_withheld"), [(0, False), (6, True), (10, False)])
def test_predicted_incidence_is_withheld_with_few_competing_events(death_count, is_withheld):
    """Predicted incidence reveals the death hazard, so is withheld if there are 1 to 9 deaths."""
    summaries = develop_trial(range(20, 1400, 20), [30] * death_count)
    curves = release_table(summaries, competing_tables.INCIDENCE_CURVES)
    assert set(curves.predicted.isna()) == {is_withheld}
    assert curves.observed.notna().all()


@pytest.mark.parametrize(
    ("death_days", "is_extracted", "expected_withheld_flags"),
    [
        ([], False, {False}),
        ([], True, {True}),
        ([30] * 8, False, {True}),
        ([30] * 12 + [1400] * 3, False, {False, True}),
    ],
)
def test_death_hazard_is_exact_at_its_last_step_and_then_withheld(
    death_days, is_extracted, expected_withheld_flags
):
    """The baseline hazard of competing death is published only in steps of at least 10 deaths.

    The table has a row for each month. The expected flags are {True} if every month is withheld,
    and {False, True} if only some are. An example patient's risk is withheld in the same months.

    - With no deaths, the hazard is withheld only if the data would have recorded any
      (`is_extracted`), since zero is then a true small count.
    - With 8 deaths, no step is complete.
    - With 12 early and 3 late deaths, the months after the first step are withheld.
    """
    table = competing_tables.BASELINE_HAZARDS
    treated_event_days = range(20, 1400, 20)
    summaries = develop_trial(treated_event_days, death_days, is_extracted)
    released = release_table(summaries, table, _recompute_example_risk)
    assert released.outcome_hazard.notna().all()
    assert released.death_hazard.isna().equals(released.example_risk.isna())
    assert set(released.death_hazard.isna()) == expected_withheld_flags
    for month, hazard in released.death_hazard.dropna().tail(1).items():
        assert hazard == pytest.approx(summaries[table].death_hazard[month])


def create_measures(table, **columns):
    """Return a result table with the schema `table` and the given `columns`.

    Other numeric columns are set to 100, which is above the disclosure threshold.
    """
    frame = pd.DataFrame(columns)
    defaults = dict.fromkeys([*table.estimates, *table.internal_columns], 100.0)
    return frame.assign(**{name: value for name, value in defaults.items() if name not in frame})


def test_control_arm_is_withheld_for_every_model_if_treated_arm_has_few_events():
    """The treated arm has 1 event, which the total minus the control arm would reveal.

    The control arm is therefore withheld for both models. The total, 26, is rounded to 30.
    """
    table = competing_tables.DISCRIMINATION
    frame = create_measures(
        table,
        arm=["Everyone", "Treated", "Control", "Control"],
        model=[competing_tables.STUDY_MODEL] * 3 + [competing_tables.FRAMINGHAM],
        patients=[1000, 500, 500, 500],
        events=[26, 1, 25, 25],
    )
    released = release_table({table: frame}, table)
    assert released.events.fillna("").tolist() == ["30", "<10", "", ""]
    assert released.estimate.notna().tolist() == [True, False, False, False]


def test_smaller_of_two_nearly_equal_subpopulations_is_withheld():
    """The subpopulation "Narrow" has only 2 patients fewer than "Wide", and may be a subset of it.

    Subtraction could reveal results for those 2 patients, so "Narrow" is withheld.
    """
    table = score_tables.PERFORMANCE
    frame = create_measures(
        table,
        population=["Everyone", "Wide", "Narrow", "Separate"],
        patients=[1000, 84, 82, 400],
        events=[200, 30, 30, 20],
        level_filter="{}",  # no subpopulation is defined by predictor levels
    )
    # Disclosure control requires a table of baseline characteristics. Its content is irrelevant.
    sizes = pd.DataFrame({"variable": ["sex"], "level": ["male"], "patients": [1000]})
    released = release_table({table: frame, CHARACTERISTICS: sizes}, table)
    assert released.estimate.notna().tolist() == [True, True, False, True]
    assert released.patients.notna().tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("where", "is_withheld"),
    [
        ({"region": ["south"]}, True),
        ({"region": ["north", "isle"]}, True),
        ({"carrier": [0]}, True),
        ({"region": ["south", "isle"]}, False),
        ({"region": ["north"]}, False),
    ],
)
def test_a_subpopulation_cannot_separate_withheld_levels(where, is_withheld):
    """Only 2 patients live in the region "isle", and only 4 are carriers.

    To prevent subtraction from the total, the counts of "south" and of non-carriers are withheld
    (NaN). The subpopulation selected by `where` is withheld if it includes just one of "isle" and
    "south", or just one carrier status, because its size would reveal the small count.
    """
    predictors = [
        {"name": "region", "type": "category", "levels": ["north", "south", "isle"]},
        {"name": "carrier", "type": "flag"},
    ]
    study = load_study({"predictors": predictors, "model": {"formula": "region + carrier"}})
    sizes = pd.DataFrame(
        {
            "variable": [
                study.columns[name].title_with_unit for name in ["region"] * 3 + ["carrier"] * 2
            ],
            "level": ["north", "south", "isle", "yes", "no"],
            "patients": [900, np.nan, 2, 4, np.nan],
        }
    )
    table = score_tables.PERFORMANCE
    frame = create_measures(
        table,
        population=["Everyone", "Part"],
        patients=[1000, 500],
        events=[200, 100],
        level_filter=[
            "{}",
            serialize_filter(SubpopulationConfig(label="Part", where=where), study),
        ],
    )
    released = release_table({table: frame, CHARACTERISTICS: sizes}, table)
    assert released.estimate.isna().tolist() == [False, is_withheld]


@pytest.mark.parametrize(
    ("populations", "first_stage_events", "expected"),
    [
        (["A", "B", "C", "D"], 4, ["A", "D"]),
        (["B", "C", "D"], 4, ["D"]),
        (["BC", "B", "D"], 4, ["D"]),
        (["A", "B"], 4, ["A"]),
        (["A", "B", "C", "D"], 20, []),
    ],
)
def test_subpopulations_do_not_reveal_small_count_by_subtraction(
    populations, first_stage_events, expected
):
    """Each subpopulation is named by the disease stages that it includes, such as "BC".

    `expected` lists the subpopulations to suppress. If stage A has only 4 events, it is suppressed.
    So is the smallest other stage, D, if the whole cohort minus B, C and D would give A's count.
    """
    stages = pd.DataFrame(
        {"patients": [100, 400, 300, 200], "events": [first_stage_events, 80, 60, 40]},
        list("ABCD"),
    )
    counts = pd.DataFrame([stages.loc[list(name)].sum() for name in ["ABCD", *populations]])
    table = score_tables.PERFORMANCE
    frame = create_measures(
        table,
        population=["Everyone", *populations],
        level_filter=["{}", *(json.dumps({"stage": list(name)}) for name in populations)],
        **counts,
    )
    sizes = stages.reset_index(names="level").assign(variable="stage")
    released = release_table({table: frame, CHARACTERISTICS: sizes}, table)
    assert released.population[released.estimate.isna()].tolist() == expected


@pytest.mark.parametrize(("last_year_events", "is_withheld"), [(7, True), (10, False)])
def test_crude_trend_is_withheld_if_one_year_has_few_events(last_year_events, is_withheld):
    """Three calendar years have 40, 30 and `last_year_events` events.

    The unadjusted trend is withheld if it would reveal a yearly count under 10. The age-adjusted
    trend reveals no yearly count, so is always published.
    """
    # Events occur on days 100, 500 and 900. A further 300 patients are censored on day 1,000.
    stop = np.repeat([100, 500, 900, 1000], [40, 30, last_year_events, 300])
    size = len(stop)
    episodes = FollowUpEpisodes(
        row=np.arange(size), start=np.zeros(size, dtype=int), stop=stop, event=stop < 1000
    )
    ages = np.random.default_rng(0).uniform(40, 80, size)
    summaries = estimate_secular_trend(episodes, entry_year=np.full(size, 2010.0), entry_age=ages)
    trend = release_table(summaries, TREND).set_index("adjusted_for")
    assert trend.estimate.isna().to_dict() == {"Nothing": is_withheld, "Age": False}


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([(0, 100), (0, 99)], [False, True]),
        ([(0, 99)], [True]),
        ([(0, 60), (0, 58)], [False, True]),
        ([(0, 60), (61, 100)], [False, True]),
        ([(0, 51), (51, 100), (0, 100)], [False, False, False]),
    ],
)
def test_gains_that_isolate_few_patients_are_withheld(ranges, expected):
    """Mean life-years gained are reported for subsets of 100 patients, given as index `ranges`.

    A subset's results are withheld if it differs by 1 to 9 patients from any of these, because
    subtraction would reveal the mean of those few patients:
    - the whole cohort;
    - a larger subset;
    - the complement of a larger subset.
    """
    masks = [np.isin(np.arange(100), range(start, stop)) for start, stop in ranges]
    frame = create_measures(
        YEARS_GAINED,
        patients=[mask.sum() for mask in masks],
        difference_count=[count_smallest_difference(mask, masks) for mask in masks],
    )
    # `risk_without`, the risk without the intervention, is one of the table's estimates.
    is_withheld = release_table({YEARS_GAINED: frame}, YEARS_GAINED).risk_without.isna()
    assert is_withheld.tolist() == expected


def test_tied_risks_are_labelled_with_their_decile_range(late_trial):
    """Each risk group is labelled with the `first` and `last` deciles (0 to 9) that it spans.

    Treatment is the trial's only predictor, so its two equal arms form two groups of five deciles.
    """
    curves = late_trial[competing_tables.INCIDENCE_CURVES]
    assert set(zip(curves["first"], curves["last"], strict=True)) == {(0, 4), (5, 9)}
    # The cumulative percentages 58, 62, 98 and 100 round to the deciles 6, 6, 10 and 10. Those
    # edges are moved so that every group spans at least one decile.
    assert find_tenth_edges(np.array([58, 4, 36, 2])).tolist() == [0, 6, 7, 9, 10]


def test_a_forced_term_has_no_selection_bar(late_trial):
    """In the plot of selection frequencies, a forced-in term has a label instead of a bar."""
    forced = late_trial[competing_tables.SELECTION]
    assert forced.forced.tolist() == [True]
    table = pd.concat([forced, forced.assign(term="age", forced=False)], ignore_index=True)
    (axes,) = competing_figures.plot_inclusion_frequencies(table).axes
    assert len(axes.patches) == 1
    assert axes.texts[0].get_text().startswith("Forced in")


def test_roc_curve_with_few_points_is_omitted():
    """The 1-year curve has only two points, so is not drawn. On its own, it gives no figure."""
    rates = [1, 0.5, 1, 0.7, 0.4, 0.1]
    points = pd.DataFrame(
        {"years": [1, 1, 2, 2, 2, 2], "sensitivity": rates, "false_positive_rate": rates}
    ).assign(outcome="Stroke")
    areas = pd.DataFrame({"outcome": "Stroke", "years": [1, 2], "estimate": [0.6, 0.7]})
    (axes,) = competing_figures.plot_roc_curves(points, areas).axes
    assert axes.get_legend_handles_labels()[1] == ["2 years: AUC 0.70"]
    assert competing_figures.plot_roc_curves(points[:2], areas) is None


@pytest.mark.parametrize(
    ("level_sizes", "is_withheld"),
    [
        ([3, 40, 57, 0, 30, 30, 40, 0], True),
        ([30, 30, 40, 0, 30, 66, 4, 0], True),
        ([30, 30, 38, 2, 30, 30, 38, 2], True),
        ([10, 40, 45, 5, 30, 30, 35, 5], False),
    ],
)
def test_profiles_omit_a_variable_with_a_small_count(level_sizes, is_withheld):
    """The table of feature means in cases and controls omits stage if it reveals a count under 10.

    `level_sizes` counts stages I, II, III and missing among the 100 cases, then the 100 controls.
    The small counts are 3 cases in stage I, 4 controls in stage III, and 4 missing values in all.
    The last scenario is safe, because its missing values total 10.
    """
    stage = pd.Categorical(np.repeat(["I", "II", "III", None] * 2, level_sizes))
    indicators = {"Stage: II": "stage", "Stage: III": "stage"}
    table = pd.DataFrame(
        {"Stage: II": stage == "II", "Stage: III": stage == "III", "Age": range(200)}
    )
    features = FeatureSet(
        table.astype(float),
        row_mask=np.ones(200, dtype=bool),
        dropped_predictors=[],
        predictor_by_indicator=indicators,
    )
    is_case = np.arange(200) < 100
    profiles = _compute_feature_profiles(
        features, pd.DataFrame({"stage": stage}), is_case, ~is_case
    ).assign(years=10.0)
    released = release_table({PROFILES: profiles}, PROFILES)
    assert set(released.feature) == ({"Age"} if is_withheld else {"Age", *indicators})
    assert released["mean"].notna().all()
    # If only 6 are neither cases nor controls, any mean could reveal that, so all are withheld.
    assert release_table({PROFILES: profiles.assign(unlabelled_count=6)}, PROFILES).empty


@pytest.mark.parametrize(
    ("excluded_count", "is_withheld"), [(np.nan, False), (4, True), (10, False)]
)
def test_characteristics_are_withheld_if_few_patients_are_excluded(excluded_count, is_withheld):
    """The table has `excluded_count` fewer patients than one published by another analysis.

    Subtracting them would reveal a count under 10. NaN means that nobody was excluded.
    """
    frame = create_measures(CHARACTERISTICS, patients=[400, 600], excluded_count=excluded_count)
    assert release_table({CHARACTERISTICS: frame}, CHARACTERISTICS).empty == is_withheld


@pytest.mark.parametrize(("excluded_count", "is_withheld"), [(np.nan, False), (4, True)])
def test_calibration_is_withheld_if_few_test_patients_are_excluded(excluded_count, is_withheld):
    """This analysis omits `excluded_count` patients (NaN if none) from the main test set.

    Subtracting its observed risks from the main analysis's would reveal those patients' outcomes.
    """
    frame = create_measures(CALIBRATION, patients=[400, 600], excluded_count=excluded_count)
    frame = frame.assign(group="All", model="A", years=5, events=50)
    released = suppress_and_round(frame, CALIBRATION, DISCLOSURE_CONFIG)
    assert released.observed.isna().all() == is_withheld


def test_a_rare_level_is_redacted_under_any_key():
    """The published settings must not name a level with few patients, wherever it appears.

    The regions "isle" and "low" are rare. "low" is also an income level and a value of the option
    `risk_region`, and is not redacted in those two uses.
    """
    region = Predictor(name="region", type="category", levels=("north", "isle", "low"))
    rare_levels = RareLevels(
        by_predictor={region: frozenset({"isle", "low"})},
        column_names=frozenset({"region", "income"}),
    )

    def create_settings(level):
        """Return study settings that name the region `level` in three different places."""
        return {
            # Nothing shows which column this list's levels belong to.
            "scores": {"black_ethnicities": ["north", level], "risk_region": "low"},
            "variations": [{"name": "other", "settings": {"region": {"levels": ["north", level]}}}],
            "person": {"region": level, "income": "low"},
            "predictors": [{"name": "income", "levels": ["low", "high"]}],
        }

    assert rare_levels.redact_config(create_settings("isle")) == create_settings("(withheld)")
