"""Summaries of sensitivity analyses whose horizons or groups differ from the main study's."""

import pandas as pd
import pytest

from chariot.targets.sensitivity.report import compute_mean_risk_change, select_main_horizon

MEAN_RISKS = pd.DataFrame(
    [
        ("Women", "The study", 10, 0.05),
        ("Women", "Longer", 10, 0.06),
        ("Women", "Longer", 15, 0.09),
        ("Everyone", "Sexes together", 10, 0.07),
    ],
    columns=["group", "variation", "years", "estimate"],
).assign(measure="mean_risk")


def test_summary_uses_main_study_horizon():
    """Three rows of `MEAN_RISKS` are at the main study's 10-year horizon. One is at 15 years."""
    assert select_main_horizon(MEAN_RISKS).estimate.tolist() == [0.05, 0.06, 0.07]


def test_mean_risk_change_requires_main_study_mean_for_group_and_horizon():
    """The change is a percentage of the main study's mean risk, which is 0.05 in women at 10 years.

    The 10-year rows are the main study itself (0%), a variant with a mean risk of 0.06 (20%), and a
    variant that pools the sexes. The main study has no pooled or 15-year risk, so those give NaN.
    """
    changes = compute_mean_risk_change(MEAN_RISKS[MEAN_RISKS.years == 10]).tolist()
    assert changes == pytest.approx([0, 20, float("nan")], nan_ok=True)
    assert compute_mean_risk_change(MEAN_RISKS[MEAN_RISKS.years == 15]).isna().all()
