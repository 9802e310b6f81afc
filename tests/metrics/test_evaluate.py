"""The public function `chariot.evaluate`: invariances, worked examples and input validation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import chariot


def simulate_cohort(seed=1, row_count=400):
    """Simulate outcomes with competing events, an informative `risk` and a random `other` risk."""
    rng = np.random.default_rng(seed)
    linear_predictor = rng.normal(-1, 1, row_count)
    # The row index is the event code: censoring, the outcome, a competing event.
    times = np.array(
        [
            rng.uniform(0, 15, row_count),
            rng.exponential(5 * np.exp(-linear_predictor)),
            rng.exponential(30, row_count),
        ]
    )
    return pd.DataFrame(
        {
            "time": times.min(axis=0),
            "event": times.argmin(axis=0),
            "risk": -np.expm1(-np.exp(linear_predictor)),
            "other": rng.uniform(0.1, 0.6, row_count),
            "sex": rng.choice(["female", "male"], row_count),
        }
    )


def evaluate_models(patients, **options):
    """Evaluate the models `risk` and `other` at a horizon of 5."""
    return chariot.evaluate(
        patients.time, patients.event, patients[["risk", "other"]], horizon=5, **options
    )


@given(st.integers(0, 1000), st.booleans())
def test_results_are_invariant_to_order_units_and_follow_up_after_horizon(seed, competing):
    """Shuffle the rows, censor at the 5-year horizon, and convert years to months."""
    patients = simulate_cohort(seed)
    transformed = patients.sample(frac=1, random_state=seed)
    is_after_horizon = transformed.time > 5
    transformed = transformed.assign(
        time=transformed.time.mask(is_after_horizon, 5),
        event=transformed.event.mask(is_after_horizon, 0),
    )
    expected = evaluate_models(patients, competing=competing)
    actual = chariot.evaluate(
        12 * transformed.time,
        transformed.event,
        transformed[["risk", "other"]],
        horizon=60,
        competing=competing,
    )
    for name in ("measures", "differences", "net_benefit"):
        pd.testing.assert_frame_equal(getattr(expected, name), getattr(actual, name), atol=1e-5)
    measures = expected.measures
    assert ((measures.lower <= measures.estimate) & (measures.estimate <= measures.upper)).all()


@given(st.integers(0, 1000), st.booleans())
def test_integer_weights_equal_duplicated_rows(seed, competing):
    """Weighting a row by 0 to 3 gives the same estimates as including it that many times."""
    patients = simulate_cohort(seed)
    frequency_weights = np.random.default_rng(seed).integers(0, 4, 400)
    options = {
        "competing": competing,
        "censoring": "marginal",
        "knots": 3,
        "thresholds": [0.2, 0.4],
    }
    weighted = evaluate_models(patients, weights=frequency_weights, **options)
    repeated = evaluate_models(patients.loc[patients.index.repeat(frequency_weights)], **options)
    # These metrics come from a regression fitted to the risks, so they agree only approximately.
    is_model_based = weighted.measures.measure.isin(["slope", "ici", "e50", "e90", "royston_d"])
    assert_allclose(
        weighted.measures.estimate[~is_model_based], repeated.measures.estimate[~is_model_based]
    )
    # Duplicated rows create ties, and slightly shift the knots and Fine-Gray weight periods.
    assert_allclose(
        weighted.measures.estimate[is_model_based],
        repeated.measures.estimate[is_model_based],
        atol=0.02,
    )
    assert_allclose(weighted.net_benefit.net_benefit, repeated.net_benefit.net_benefit, atol=1e-12)
    # Dividing all weights by a constant changes nothing.
    pd.testing.assert_frame_equal(
        weighted.measures,
        evaluate_models(patients, weights=frequency_weights / 7, **options).measures,
    )


def test_differences_match_metrics_and_better_model_sets_censoring_weights():
    """`differences` is the second model's metrics minus the first's.

    The models are the columns `risk` (informative) and `other` (random). Both use censoring weights
    stratified by the better model, so `risk` has the same metrics as when it is evaluated alone.
    """
    patients = simulate_cohort()
    result = evaluate_models(patients)
    estimates = result.measures.pivot(index="measure", columns="model", values="estimate")
    assert_allclose(
        result.differences.estimate, (estimates.other - estimates.risk)[result.differences.measure]
    )
    single_model_result = chariot.evaluate(patients.time, patients.event, patients.risk, horizon=5)
    assert_allclose(
        single_model_result.measures.estimate, estimates.risk[single_model_result.measures.measure]
    )
    assert single_model_result.differences.empty
    assert list(single_model_result.differences.columns) == list(result.differences.columns)


def test_subgroups_are_evaluated_separately_and_small_ones_get_a_note():
    """The subgroup "unknown" has three patients and no events, so gets a note and no plot."""
    patients = simulate_cohort()
    patients.loc[patients.query("event == 0").index[:3], "sex"] = "unknown"
    result = evaluate_models(patients, by=patients.sex)
    male_metrics = (
        result.measures.query("group == 'male'").drop(columns="group").reset_index(drop=True)
    )
    pd.testing.assert_frame_equal(
        male_metrics, evaluate_models(patients.query("sex == 'male'")).measures
    )
    assert set(result.measures.query("group == 'unknown'").note) == {
        "not estimable: too few events"
    }
    # Two sexes × two models × two axes (a calibration plot and a histogram of risks).
    assert len(result.plot_calibration().axes) == 8
    assert [axes.get_title("left") for axes in result.plot_decision_curve().axes] == [
        "female",
        "male",
    ]


def test_net_benefit_matches_manual_calculation_with_inclusive_threshold():
    """A risk equal to the threshold is positive, so there are 1 true and 2 false positives."""
    result = chariot.evaluate(
        time=[1, 9, 9, 2, 9],
        event=[1, 0, 0, 1, 0],
        risk=[0.2, 0.2, 0.5, 0.1, 0],
        horizon=5,
        thresholds=0.2,
    )
    # Net benefit is (true positives − false positives / 4) / n, as the threshold odds are 1 to 4.
    assert result.net_benefit.set_index("model").net_benefit.to_dict() == pytest.approx(
        {"model": (1 - 2 / 4) / 5, "Treat all": (2 - 3 / 4) / 5, "Treat none": 0}
    )


def test_wolbers_c_keeps_competing_events_in_risk_set():
    """The event codes are 0 for censoring, 1 for the outcome and 2 for a competing event."""
    result = chariot.evaluate(
        time=[1, 2, 3, 9, 1],
        event=[2, 1, 1, 1, 0],
        risk=[0.9, 0.5, 0.4, 0.1, 0],
        horizon=5,
        competing=True,
    )
    # The event at time 2 is concordant in 2 of 3 comparable pairs, and that at time 3 in 1 of 2.
    # Both counts include the patient with a competing event at time 1.
    assert result.measures.set_index("measure").estimate["wolbers_c"] == pytest.approx(3 / 5)


def test_null_model_brier_score_has_binomial_standard_error():
    """Every predicted risk equals the event proportion, 0.1, and nobody is censored early."""
    event = np.arange(1000) < 100
    result = chariot.evaluate(
        time=np.where(event, 1, 9), event=event, risk=np.full(1000, 0.1), horizon=5
    )
    measures = result.measures.set_index("measure")
    # The squared error is 0.01 + 0.8 × event, and `event` has variance 0.1 × 0.9 = 0.09.
    assert measures.standard_error["brier"] == pytest.approx(0.8 * np.sqrt(0.09 / 1000))
    assert measures.estimate[["scaled_brier", "auc"]].tolist() == pytest.approx([0, 0.5])
    # Constant risks have no calibration slope, but can still be plotted.
    assert "risks that differ" in measures.note["slope"]
    assert result.plot_calibration().axes and result.plot_decision_curve().axes


def test_evaluate_accepts_timedeltas_and_polars_frames():
    patients = simulate_cohort()
    polars_frame = pl.from_pandas(patients)
    result = chariot.evaluate(
        pd.to_timedelta(patients.time, "D"),
        polars_frame["event"],
        polars_frame["risk", "other"],
        pd.Timedelta(days=5),
        by=polars_frame["sex"],
    )
    assert_allclose(
        result.measures.estimate, evaluate_models(patients, by=patients.sex).measures.estimate
    )


@pytest.mark.parametrize(
    ("build_overrides", "message"),
    [
        pytest.param(
            lambda patients: {"risk": 100 * patients.risk},
            "risk.*percentages",
            id="risk as percentage",
        ),
        pytest.param(
            lambda patients: {"risk": {"old": patients.risk.mask(patients.index == 3)}},
            "risk of old.*missing",
            id="missing risk",
        ),
        pytest.param(
            lambda patients: {"risk": patients.risk.sort_values()},
            "index.*orders",
            id="misaligned index",
        ),
        pytest.param(lambda patients: {"risk": {}}, "risk.*1 to 100 models", id="no models"),
        pytest.param(
            lambda patients: {"risk": {"Treat all": patients.risk}},
            "Treat all.*reserved",
            id="reserved model name",
        ),
        pytest.param(
            lambda patients: {"horizon": 1826},
            "horizon of 1826.*follow-up",
            id="horizon after follow-up",
        ),
        pytest.param(lambda patients: {"horizon": 0}, "horizon of 0.*follow-up", id="zero horizon"),
        pytest.param(
            lambda patients: {"time": patients.time * 365 + 20},
            "no events.*horizon",
            id="no events by horizon",
        ),
        pytest.param(
            lambda patients: {"event": 1 + (patients.event == 1)},
            "event == 2",
            id="event coded 1 and 2",
        ),
        pytest.param(
            lambda patients: {"weights": -patients.risk},
            "weights.*0 or more",
            id="negative weights",
        ),
        pytest.param(lambda patients: {"by": patients.risk}, "`by`.*distinct", id="continuous by"),
        pytest.param(lambda patients: {"by": "sex"}, "`by`.*one value", id="column name as by"),
        pytest.param(
            lambda patients: {"by": patients.sex.mask(patients.index == 3)},
            "`by`.*missing",
            id="missing by",
        ),
        pytest.param(
            lambda patients: {"censoring": "km"}, "censoring.*by_risk", id="unknown censoring"
        ),
        pytest.param(lambda patients: {"knots": 2}, "knots.*3 to 7", id="too few knots"),
        pytest.param(
            lambda patients: {"thresholds": [10]},
            "thresholds.*percentages",
            id="threshold as percentage",
        ),
    ],
)
def test_invalid_input_raises_input_error(build_overrides, message):
    patients = simulate_cohort()
    arguments = {
        "time": patients.time,
        "event": patients.event,
        "risk": patients.risk,
        "horizon": 5,
    }
    with pytest.raises(chariot.InputError, match=message):
        chariot.evaluate(**arguments | build_overrides(patients))
