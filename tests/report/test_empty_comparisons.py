"""Report summaries warn of uninformative comparisons, and label the competing-risk bias."""

import pandas as pd
import pytest

from chariot.analyses.schemas import OTHER_DEATHS
from chariot.report.summary import ReportContext
from chariot.report.warnings import list_competing_event_warnings
from chariot.targets.sensitivity.report import list_identical_variations
from chariot.targets.uncertainty.report import list_missing_column_warnings
from chariot.targets.uncertainty.tables import MODELS


def test_variations_identical_to_main_study_are_listed():
    """A sensitivity analysis ("variation") is listed if its estimates equal the main study's.

    Nothing is listed if all of the estimates are missing.
    """
    estimates = {"The study": [0.3, None], "Same": [0.3, None], "Different": [0.31, None]}
    rows = [
        {"variation": name, "measure": measure, "estimate": value}
        for name, values in estimates.items()
        for measure, value in zip(("mean_risk", "slope"), values, strict=True)
    ]
    table = pd.DataFrame(rows).assign(group="Everyone", years=5, lower=0.2, upper=0.4)
    assert list_identical_variations(table) == ["Same"]
    assert list_identical_variations(table.assign(estimate=float("nan"))) == []


def test_models_with_unavailable_terms_are_listed():
    """The warning names only model B, whose note says that the cohort lacks a predictor."""
    notes = [None, "The cohort lacks bmi.", "Powers of age: 1."]
    models = pd.DataFrame({"model": ["A", "B", "C"], "notes": notes})
    (warning,) = list_missing_column_warnings(ReportContext({MODELS: models}, {}))
    assert warning.text.endswith(": B.")
    assert not list(
        list_missing_column_warnings(ReportContext({MODELS: models.assign(notes=float("nan"))}, {}))
    )


@pytest.mark.parametrize(
    ("percents", "expected_suffix"), [([12, 24], "(ages 70 to 80)."), ([12, 3], "(All ages).")]
)
def test_competing_risk_warning_names_age_band_with_largest_bias(percents, expected_suffix):
    """Ignoring competing deaths overstates risk, and the warning names the worst age band.

    `percents` has the overstatement for all ages and for ages 70 to 80.
    """
    rows = pd.DataFrame({"group": "Everyone", "age": ["All ages", "70 to 80"]})
    context = ReportContext({OTHER_DEATHS: rows.assign(overstated_percent=percents)}, {})
    assert next(list_competing_event_warnings(context)).text.endswith(expected_suffix)
