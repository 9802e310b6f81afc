"""How individual risks change across Cox models that make different modelling choices."""

import numpy as np
import pandas as pd
import pytest

from chariot.cohort.patients import Cohort
from chariot.targets.uncertainty import tables
from chariot.targets.uncertainty.comparison import ModelComparison
from chariot.targets.uncertainty.risks import compute_percentile_ranges, tabulate_reclassification
from chariot.targets.uncertainty.trend import FollowUpEpisodes

REGIONS = {"North West": 1.4, "London": 0.75, "South West": 1.0, "West Midlands": 1.15}
MODELS = [
    {
        "name": "A",
        "label": "Few",
        "adds": "sex + age + sbp + smoking + absent",
        "polynomials": ["age"],
    },
    {"name": "B", "label": "Calendar time", "adds": "caltime"},
    {"name": "C", "label": "Region", "random_intercept": "region"},
    {"name": "D", "label": "Imputed", "inputs": "imputed"},
]


@pytest.fixture(scope="module")
def results(create_pipeline):
    """Return tables that compare four Cox models in a simulated cohort.

    The true hazard falls by 5% per calendar year and differs by region. Nobody starts treatment.
    """
    truth = {"secular_trend": 0.95, "region_effects": REGIONS, "drop_in": "none"}
    synthetic = {"people": 80_000, "hazard_multiplier": 2, **truth}
    pipeline = create_pipeline(
        "uncertainty", by=[], synthetic=synthetic, uncertainty={"models": MODELS}
    )
    return ModelComparison(pipeline.impute_group()).compute_results()


def test_simulated_secular_trend_is_recovered(results):
    """The true hazard ratio per calendar year is 0.95.

    Two confidence intervals must cover it: that of the age-adjusted incidence rate ratio, and that
    of the Cox model's hazard ratio for calendar time (`caltime`, in days).
    """
    trend = results[tables.TREND].set_index(["cohort", "adjusted_for"]).loc[("The cohort", "Age")]
    assert trend.lower < 0.95 < trend.upper
    assert trend.upper < 0.97  # the interval is narrow enough to show a clear decline
    per_day = results[tables.HAZARD_RATIOS].set_index("term").loc["caltime"]
    assert per_day.lower**365.25 < 0.95 < per_day.upper**365.25


def test_simulated_regional_effects_are_recovered(results):
    """Regional hazard ratios, relative to London, match the simulated ones in `REGIONS`."""
    ratios = results[tables.HAZARD_RATIOS].set_index("term").estimate
    for region, truth in REGIONS.items():
        ratio_to_london = ratios[f"region{region}"] / ratios["regionLondon"]
        assert ratio_to_london == pytest.approx(truth / REGIONS["London"], rel=0.15)


def test_declining_trend_reclassifies_later_population_downwards(results):
    """Incidence falls over time, so adding calendar time (model B) lowers recent patients' risks.

    `crossing` counts the patients who change sides of the treatment threshold between model A and
    model B. Far more should start above the threshold ("All above") than below it ("All below").
    """
    crossing = results[tables.POPULATION_RECLASSIFICATION].set_index(["model", "origin"]).crossing
    assert crossing["B", "All above"] > 10 * crossing["B", "All below"]


def test_model_notes_name_predictor_missing_from_cohort(results):
    """The first model's formula has a predictor named "absent", which the cohort does not have."""
    assert "lacks absent" in results[tables.MODELS].notes[0]


def test_treatment_intervals_match_manual_calculation():
    """Records of starting ("on") and stopping ("off") a statin become periods of use.

    Patient 0 has two periods, and the event ends the second. Patient 1 stops before the event.
    Patient 2 starts on the last day of follow-up, so has no period.
    """
    patients = pd.DataFrame({"time": [1000, 500, 300], "event": [1, 1, 1]})
    # Each record is (patient index, day, status).
    rows = [(0, 0, "on"), (0, 100, "on"), (0, 200, "off"), (0, 700, "on"), (1, 50, "on")]
    rows += [(1, 400, "off"), (2, 300, "on")]
    changes = pd.DataFrame(rows, columns=["row", "day", "status"]).assign(exposure="statin")
    intervals = FollowUpEpisodes.from_drug_exposure("statin", Cohort(patients, changes))
    actual = np.column_stack([intervals.row, intervals.start, intervals.stop, intervals.event])
    assert actual.tolist() == [[0, 0, 200, 0], [0, 700, 1000, 1], [1, 50, 400, 0]]


def test_percentile_ranges_and_reclassification_match_manual_calculation():
    """Model A gives 201 patients a risk of 9.5% and 10 a risk of 12.5%.

    Model B spreads the 201 evenly from 0% to 20%. Their 2.5th and 97.5th percentiles are thus 0.5%
    and 19.5%, and 101 of them reach the 10% threshold. The other 10 stay above the threshold.

    `band` and `origin` both group the patients by their risk under model A. Band 9 is 9% to 10%.
    """
    risks = {"A": np.repeat([0.095, 0.125], [201, 10]), "B": np.arange(211) / 1000}
    ranges = compute_percentile_ranges(risks).set_index("band")
    assert ranges.loc[9, ["lower", "upper"]].tolist() == [0.005, 0.195]
    assert np.isnan(ranges.lower[12])  # too few patients for centiles
    crossing = tabulate_reclassification(risks, 0.1).set_index("origin").crossing
    assert crossing[["9 to 10%", "All below", "All above"]].tolist() == [101, 101, 0]
