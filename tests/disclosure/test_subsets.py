"""An analysis of a subset of the main study's patients does not reveal a few exclusions."""

import numpy as np
import pandas as pd
import pytest

from chariot.analyses import schemas
from chariot.analyses.subset_counts import (
    count_level_exclusions,
    count_smallest_combination,
    limit_proportions,
)
from chariot.disclosure.primary import suppress_and_round
from chariot.report.summary import ReportContext
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.study.loading import load_study
from chariot.tables import add_key_columns
from chariot.targets.learners.comparison import _compute_feature_profiles
from chariot.targets.learners.features import FeatureSet
from chariot.targets.lifetime.report import _list_model_warnings
from chariot.targets.uncertainty import tables as uncertainty_tables
from chariot.targets.uncertainty.report import RECLASSIFICATION_SPEC, _extrapolate_to_population
from chariot.targets.uncertainty.risks import tabulate_reclassification


@pytest.mark.parametrize(
    ("censoring_day", "expected"), [(100, [80, 3, 80]), (1826, [80, 3, 3])], ids=["early", "late"]
)
def test_only_proportions_are_limited_by_the_excluded_count(censoring_day, expected):
    """With 3 patients excluded, a proportion's `min_disclosable_count` falls from 80 to 3.

    Disclosure control suppresses an estimate if that count is small. `share_treated` is always a
    proportion, and `slope` never is. The `observed` 5-year risk is one only if nobody is censored
    before day 1826. An excluded count of NaN changes nothing.
    """
    measures = pd.DataFrame(
        {"measure": ["slope", "share_treated", "observed"], "years": 5, "min_disclosable_count": 80}
    )
    outcomes = SurvivalOutcomes(time=np.array([50, censoring_day]), status=np.array([1, 0]))
    assert limit_proportions(measures, 3, outcomes).min_disclosable_count.tolist() == expected
    assert limit_proportions(measures, np.nan, outcomes).min_disclosable_count.tolist() == [80] * 3


def test_exclusions_are_counted_by_level():
    """Each row gets the smallest number of patients excluded from any level of its variable.

    The subset excludes 3 smokers and 37 non-smokers, who are 20 men and 20 women.
    """
    full_table = pd.DataFrame(
        {"variable": ["smoker", "smoker", "male", "male"], "level": ["yes", "no"] * 2}
    ).assign(patients=500)
    subset_table = full_table.assign(patients=[497, 463, 480, 480])
    assert count_level_exclusions(subset_table, full_table).tolist() == [3, 3, 20, 20]
    assert count_level_exclusions(full_table, full_table).isna().all()


@pytest.mark.parametrize(
    ("other_ranges", "expected"),
    [
        pytest.param([(0, 296)], 4, id="nearly equal"),
        pytest.param([(305, 600)], 5, id="nearly complementary"),
        pytest.param([(0, 100), (100, 297)], 3, id="nearly the sum of two"),
        pytest.param([(200, 400)], 300, id="partly overlapping"),
    ],
)
def test_patients_isolated_by_combining_subpopulations(other_ranges, expected):
    """Adding and subtracting subpopulations can leave a few patients, whose number is returned.

    The tested subpopulation is rows 0 to 299 of 600, and `other_ranges` defines the others. For
    example, subtracting rows 0 to 295 leaves 4 patients. The whole cohort can be subtracted too.
    """
    rows = np.arange(600)
    other_masks = [(start <= rows) & (rows < stop) for start, stop in other_ranges]
    no_events = np.zeros(600, dtype=bool)
    assert count_smallest_combination(rows < 300, other_masks, no_events) == expected


def test_profiles_count_the_censored_patients_of_each_level():
    """`level_count` is the smallest count in the table of smoking by status: 4 censored smokers.

    `profiles` has the mean of `smoker` in two rows, for cases and for controls. Both get that
    count, although censored patients are in neither row.
    """
    smoker = np.repeat([1, 0, 1, 0, 1, 0], [50, 50, 50, 50, 4, 46])
    status = np.repeat(["case", "control", "censored"], [100, 100, 50])
    patients = pd.DataFrame({"smoker": smoker})
    # All 250 patients are retained, no predictor is dropped, and `smoker` is its own indicator.
    features = FeatureSet(patients, np.ones(250, dtype=bool), [], {"smoker": "smoker"})
    profiles = _compute_feature_profiles(features, patients, status == "case", status == "control")
    assert profiles.level_count.tolist() == [4, 4]


@pytest.mark.parametrize(("excluded_count", "is_withheld"), [(4, True), (np.nan, False)])
def test_reclassified_percentages_are_withheld_if_few_are_excluded(excluded_count, is_withheld):
    """Comparing a subset's percentages with the full cohort's could reveal 4 excluded patients.

    The counts extrapolated to the whole population are withheld too. NaN means none were excluded.
    """
    study = load_study({})
    first_risk, second_risk = np.random.default_rng(0).uniform(0, 0.2, (2, 1000))
    table = uncertainty_tables.POPULATION_RECLASSIFICATION
    results = add_key_columns(
        {table: tabulate_reclassification({"A": first_risk, "B": second_risk}, threshold=0.1)},
        group="Everyone",
        excluded_count=excluded_count,
    )
    released = suppress_and_round(
        results[table], table, study.disclosure, RECLASSIFICATION_SPEC.derive_columns
    )
    assert released.percent.isna().all() == is_withheld
    assert (_extrapolate_to_population(study, results) is None) == is_withheld


@pytest.mark.parametrize(
    ("change", "is_departure"),
    [("No risk is given where stage is I: withheld", False), ("age was made linear", True)],
)
def test_withheld_coefficient_is_not_a_departure_from_the_lifetime_formula(change, is_departure):
    """The report warns that a model departs from its formula only if a term was simplified.

    A coefficient that disclosure control withholds was still fitted as specified.
    """
    changes = pd.DataFrame({"group": ["Everyone"], "change": [change]})
    warnings = _list_model_warnings(ReportContext({schemas.SIMPLIFICATIONS: changes}, {}), years=5)
    assert any("depart" in warning.text for warning in warnings) == is_departure
