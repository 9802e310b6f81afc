"""Two published validation studies, compared with results from R."""

import json

import numpy as np
import pandas as pd
import pytest

import chariot


def read_reference_case(reference_directory, cohort_name, risks_name, expected_name):
    """Return a cohort merged with its predicted risks, and R's validation results for them.

    The three names are file names without their extensions.
    """
    directory = reference_directory / "validation"
    patients = pd.read_csv(directory / f"{cohort_name}.csv").merge(
        pd.read_csv(directory / f"{risks_name}.csv")
    )
    return patients, json.loads((directory / f"{expected_name}.json").read_text())["validation"]


def assert_metrics_match(table, expected):
    """Compare `table` with R's estimates and, for keys ending in `_se`, its standard errors."""
    for name, value in expected.items():
        if name.endswith("_se"):
            measure = name.removesuffix("_se")
            assert table.standard_error[measure] == pytest.approx(value, rel=0.002), name
        elif name != "net_benefit":  # net benefit is in a separate table, by threshold
            assert table.estimate[name] == pytest.approx(value, abs=1e-8), name


def assert_model_results_match(result, model, expected):
    """Compare the metrics and net benefit of one `model` with R's."""
    assert_metrics_match(result.measures.query("model == @model").set_index("measure"), expected)
    net_benefit = result.net_benefit.query("model == @model").set_index("threshold").net_benefit
    for threshold, value in expected["net_benefit"].items():
        assert net_benefit[float(threshold)] == pytest.approx(value, abs=1e-8)


def test_rotterdam_models_validated_on_gbsg_match_r(reference_directory):
    """Validate two breast cancer models from the Rotterdam cohort in the GBSG trial, at 5 years.

    `with_pgr` adds progesterone receptor level to the `basic` model.
    """
    gbsg, expected = read_reference_case(
        reference_directory, "gbsg", "gbsg_risks", "rotterdam_gbsg"
    )
    risks = gbsg[["basic", "with_pgr"]]
    result = chariot.evaluate(gbsg.time, gbsg.event, risks, 5, censoring="marginal")
    for model in risks:
        assert_model_results_match(result, model, expected[model])
    assert_metrics_match(result.differences.set_index("measure"), expected["second_minus_first"])
    assert set(result.differences.reference) == {"basic"}


def test_competing_risk_validation_matches_r(reference_directory):
    """Five-year risks of breast cancer recurrence are validated with death as a competing event."""
    patients, expected = read_reference_case(
        reference_directory, "recurrence_validation", "recurrence_risks", "recurrence"
    )
    result = chariot.evaluate(
        patients.time, patients.event, patients.risk, 5, competing=True, censoring="marginal"
    )
    assert_model_results_match(result, "model", expected["model"])
    measures = result.measures.set_index("measure")
    # With competing events, Wolbers's C replaces Harrell's and Uno's.
    assert measures.estimate["wolbers_c"] == pytest.approx(0.71, abs=0.005)
    assert not {"harrell_c", "uno_c"} & set(measures.index)
    # The mean, median and 90th percentile of absolute calibration error, from a Fine-Gray model in
    # the R package cmprsk.
    r_errors = {"ici": 0.0248949, "e50": 0.0277013, "e90": 0.035101}
    assert measures.estimate[list(r_errors)].to_dict() == pytest.approx(r_errors, abs=1e-4)
    # R's calibration slope matches only approximately, because it uses Breslow's method for ties.
    assert measures.estimate["slope"] == pytest.approx(1.3544509, abs=1e-3)
    assert measures.standard_error["slope"] == pytest.approx(0.1674937, rel=0.002)


def test_calibration_censors_follow_up_at_horizon_by_default(reference_directory):
    """Calibration at 1 year is the same whether or not the data are first censored at 1 year.

    The option `whole_follow_up` uses later events too, by assuming proportional hazards. In these
    data, it underestimates the integrated calibration index (ICI) by more than half.
    """
    horizon = 1  # year
    rotterdam = pd.read_csv(reference_directory / "validation" / "rotterdam.csv")
    fit = chariot.fit_cox(rotterdam, "size + rcs(nodes, [0, 1, 9]) + grade3")
    risk = fit.risk(rotterdam, horizon)
    time, event = rotterdam.time, rotterdam.event
    default_result = chariot.calibration(time, event, risk, horizon)
    whole_follow_up_result = chariot.calibration(time, event, risk, horizon, whole_follow_up=True)
    censored_result = chariot.calibration(
        np.minimum(time, horizon), event * (time <= horizon), risk, horizon
    )
    assert default_result.ici == censored_result.ici > 2 * whole_follow_up_result.ici
