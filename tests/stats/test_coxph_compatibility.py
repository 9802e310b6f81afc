"""Features of R's coxph in `fit_cox`: delayed entry, strata, case weights and robust errors."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import chariot
from chariot.stats.cox import influence
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix

FORMULA = "x + flag + strata(site)"
ROBUST_OPTIONS = {"case_weights": "weight", "cluster": "family"}
parametrize_seeds = pytest.mark.parametrize("seed", range(5))

# From R's survival package, for `example_rows`. The conditional risks are from survfit, starting at
# time 6.5. `compute_reference_quantities` defines each key.
R_RESULTS = {
    "efron": {
        "coefficients": [-0.09346513249, -0.145944713],
        "log_likelihood": -135.1554967,
        "clustered_se": [0.1440193706, 0.286867191],
        "fractional_weight_se": [0.1444466264, 0.2838544801],
        "integer_weight_se": [0.06229935774, 0.1511143603],
        "risk": [0.59811216, 0.7202439239],
        "conditional_risk": [0.3838782765, 0.5171072906],
        "final_cumulative_hazard": [4.411795009, 3.158942637],
        "limits_and_wald_test": [0.6867823068, 1.207808605, -0.6489761209, 0.5163538109],
    },
    "breslow": {
        "coefficients": [-0.07951045067, -0.1709793159],
        "log_likelihood": -138.0320108,
        "clustered_se": [0.1386620184, 0.2709414696],
        "fractional_weight_se": [0.1375301315, 0.2741197873],
        "integer_weight_se": [0.06187824693, 0.1509811455],
        "risk": [0.5756096146, 0.7113870315],
        "conditional_risk": [0.3698740359, 0.5064794706],
        "final_cumulative_hazard": [4.080007893, 3.095264738],
        "limits_and_wald_test": [0.7037845457, 1.211988151, -0.5734118946, 0.5663658385],
    },
}


@pytest.fixture
def example_rows():
    """Return 60 deterministic (start, stop] rows with ties, strata, clusters and case weights."""
    i = np.arange(1, 61)
    return pd.DataFrame(
        {
            "start": i * 7 % 11,
            "stop": i * 7 % 11 + 1 + i * i % 13,
            "event": 1 * (i % 5 > 0),
            "x": i * 13 % 17 / 4 - 2,
            "flag": 1 * (i * 5 % 7 < 3),
            "site": np.where(i % 4, "a", "b"),
            "family": i % 20,
            "weight": 0.5 + i % 6 / 4,
        }
    )


def simulate_rows(seed, row_count=300):
    """Simulate rows with the same columns as `example_rows`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    start = rng.integers(0, 80, row_count)
    return pd.DataFrame(
        {
            "start": start,
            "stop": start + 2 + rng.exponential(30 * np.exp(-x / 2)).astype(int),
            "event": 1 * (rng.random(row_count) < 0.7),
            "x": x,
            "flag": rng.integers(0, 2, row_count),
            "site": rng.choice(["a", "b", "c"], row_count),
            "family": rng.integers(0, 60, row_count),
            "weight": rng.uniform(0.2, 3, row_count),
        }
    )


def fit_model(rows, formula=FORMULA, **options):
    """Fit a Cox model to (start, stop] rows."""
    return chariot.fit_cox(rows, formula, **{"time": "stop", "start": "start"} | options)


def assert_fits_equal(actual, expected):
    """Compare two fits' coefficients, covariance, log-likelihood and baseline hazard."""
    assert_allclose(actual.beta, expected.beta, atol=1e-9)
    assert_allclose(actual.covariance, expected.covariance, rtol=1e-6)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-10)
    assert_allclose(actual.baseline_hazard, expected.baseline_hazard, rtol=1e-7)


@pytest.mark.parametrize(
    ("model_name", "formula", "options"),
    [
        ("start_stop", "age + surgery + transplant", {}),
        ("strata", "age + transplant + strata(surgery)", {}),
        ("weighted_robust", "age + surgery + transplant", ROBUST_OPTIONS | {"cluster": "patid"}),
    ],
)
def test_fit_matches_r_on_heart_transplant_data(reference_directory, model_name, formula, options):
    expected = json.loads((reference_directory / "validation/heart.json").read_text())[model_name]
    fit = fit_model(pd.read_csv(reference_directory / "validation/heart.csv"), formula, **options)
    assert fit.coefficients.to_dict() == pytest.approx(expected["coefficients"], rel=1e-6)
    assert fit.standard_errors.to_dict() == pytest.approx(expected["standard_errors"], rel=1e-6)
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-6)
    assert "103 patients in 172 rows, 75 events" in str(fit)


def compute_reference_quantities(rows, ties):
    """Fit Cox models to `rows`, and return the quantities that are compared with R's coxph."""
    clustered_fit = fit_model(rows, ties=ties, **ROBUST_OPTIONS)
    # As in R, fractional case weights give robust standard errors and integer ones do not.
    fractional_weight_fit = fit_model(rows, ties=ties, case_weights="weight")
    integer_weight_fit = fit_model(rows, ties=ties, case_weights=4 * rows.weight)
    return {
        "coefficients": clustered_fit.coefficients,
        "log_likelihood": clustered_fit.log_likelihood,
        "clustered_se": clustered_fit.standard_errors,
        "fractional_weight_se": fractional_weight_fit.standard_errors,
        "integer_weight_se": integer_weight_fit.standard_errors,
        # Two patients' risks by time 12: from time 0, and given survival to time 6.
        "risk": clustered_fit.risk(rows[2:4], 12),
        "conditional_risk": clustered_fit.risk(rows[2:4], 12, start=6),
        "final_cumulative_hazard": clustered_fit.baseline_hazard.groupby("site").max(),
        "limits_and_wald_test": clustered_fit.summary().loc["x", ["lower", "upper", "z", "p"]],
    }


@pytest.mark.parametrize("quantity", R_RESULTS["efron"])
@pytest.mark.parametrize("ties", R_RESULTS)
def test_fit_matches_r_with_delayed_entry_strata_weights_and_clusters(example_rows, ties, quantity):
    actual = compute_reference_quantities(example_rows, ties)[quantity]
    assert_allclose(actual, R_RESULTS[ties][quantity], rtol=1e-6)


@parametrize_seeds
def test_fit_is_invariant_to_splitting_rows(seed):
    rows = simulate_rows(seed)
    split_time = np.random.default_rng(seed).integers(rows.start + 1, rows.stop)
    split_rows = pd.concat([rows.assign(stop=split_time, event=0), rows.assign(start=split_time)])
    assert_fits_equal(fit_model(split_rows, **ROBUST_OPTIONS), fit_model(rows, **ROBUST_OPTIONS))


@parametrize_seeds
def test_fit_is_invariant_to_row_order(seed):
    rows = simulate_rows(seed)
    assert_fits_equal(
        fit_model(rows.sample(frac=1, random_state=seed), **ROBUST_OPTIONS),
        fit_model(rows, **ROBUST_OPTIONS),
    )


@parametrize_seeds
def test_stratified_likelihood_is_sum_over_strata(seed):
    def evaluate_likelihood(rows, strata=None):
        """Return the log-likelihood, gradient and information at a fixed beta, as one vector."""
        follow_up = replace(FollowUp.from_frames(rows, time="stop", start="start"), strata=strata)
        design = DesignMatrix.from_matrix(rows[["x", "flag"]].to_numpy())
        point = PartialLikelihood(design, RiskSets(follow_up)).evaluate(np.array([0.4, -0.3]))
        gradient, information, _ = point.compute_derivatives()
        return np.array([point.log_likelihood, *gradient, *information.ravel()])

    rows = simulate_rows(seed)
    sum_over_strata = sum(
        evaluate_likelihood(stratum_rows) for _, stratum_rows in rows.groupby("site")
    )
    assert_allclose(
        evaluate_likelihood(rows, strata=pd.factorize(rows.site)[0]), sum_over_strata, rtol=1e-10
    )


@parametrize_seeds
def test_frequency_weights_equal_duplicated_rows_within_clusters(seed):
    rows = simulate_rows(seed).assign(count=np.random.default_rng(seed).poisson(1.2, 300))
    weighted_fit = fit_model(rows, weights="count", cluster="family")
    duplicated_fit = fit_model(rows.loc[rows.index.repeat(rows["count"])], cluster="family")
    assert_fits_equal(weighted_fit, duplicated_fit)
    assert weighted_fit.sample == duplicated_fit.sample
    assert_allclose(weighted_fit.risk(rows, days=60), duplicated_fit.risk(rows, days=60), rtol=1e-7)


def split_at_treatment_start(rows, seed):
    """Split each row at a random time, after which the patients with `flag` = 1 are `treated`."""
    split_time = np.random.default_rng(seed).integers(rows.start + 1, rows.stop)
    before = rows.assign(stop=split_time, event=0, treated=0)
    after = rows.assign(start=split_time, treated=rows.flag)
    return pd.concat([before, after])


@parametrize_seeds
def test_delayed_entry_with_offsets_matches_time_varying_fit(seed):
    """Fixing a time-varying treatment's effect at its estimate leaves other estimates unchanged."""
    rows = simulate_rows(seed).assign(patid=range(300))
    split_rows = split_at_treatment_start(rows, seed)
    time_varying_fit = fit_model(split_rows, "x + treated + strata(site)")
    treatment_effect = time_varying_fit.coefficients["treated"]
    intervals = split_rows.assign(offset=split_rows.treated * treatment_effect)
    offset_fit = fit_model(rows, "x + strata(site)", intervals=intervals)
    assert offset_fit.coefficients["x"] == pytest.approx(
        time_varying_fit.coefficients["x"], rel=1e-8
    )
    assert_allclose(offset_fit.baseline_hazard, time_varying_fit.baseline_hazard, rtol=1e-8)


@parametrize_seeds
def test_step_matrix_accrues_hazard_from_delayed_entry(seed):
    """The step matrix times the cumulative baseline hazard gives each patient's accrued hazard.

    With a baseline hazard of 1 per day, each interval contributes exp(offset) × its duration.
    """
    rows = simulate_rows(seed).assign(patid=range(300))
    split_rows = split_at_treatment_start(rows, seed)
    intervals = split_rows.assign(offset=0.5 * split_rows.treated)
    follow_up = FollowUp.from_frames(rows, intervals, time="stop", start="start")
    days = np.arange(1, 2000)
    cumulative_baseline = np.append(0, days)
    interval_hazards = np.exp(intervals.offset) * (intervals.stop - intervals.start)
    expected = interval_hazards.groupby(intervals.patid.to_numpy()).sum()
    assert_allclose(follow_up.build_step_matrix(days) @ cumulative_baseline, expected)


def test_likelihood_keeps_precision_with_extreme_relative_hazards():
    """With delayed entry, risk set sums could lose precision. Compare with direct log-sum-exp."""
    rows = simulate_rows(0)
    rows["x"] += rows.start  # relative hazards span a factor of e^80
    risk_sets = RiskSets(FollowUp.from_frames(rows, time="stop", start="start"))
    point = PartialLikelihood(
        DesignMatrix.from_columns(x=rows.x), risk_sets, ties="breslow"
    ).evaluate(np.ones(1))
    log_likelihood = gradient = 0
    for event_row in rows[rows.event == 1].itertuples():
        x = rows.x[(rows.start < event_row.stop) & (event_row.stop <= rows.stop)]
        log_likelihood += event_row.x - logsumexp(x)
        gradient += event_row.x - x @ np.exp(x - logsumexp(x))
    assert point.log_likelihood == pytest.approx(log_likelihood, rel=1e-12)
    assert point.gradient[0] == pytest.approx(gradient, rel=1e-11)


def test_matched_pairs_hazard_ratio_equals_discordant_pair_ratio():
    # Conditional logistic regression. The (case, control) pairs include 3,000 with only the case
    # exposed and 1,000 with only the control exposed.
    exposed = np.repeat([[1, 0], [0, 1], [1, 1], [0, 0]], [3000, 1000, 2000, 4000], axis=0)
    pairs = pd.DataFrame({"exposed": exposed.ravel(), "pair": np.arange(20_000) // 2, "time": 1})
    fit = chariot.fit_cox(pairs.assign(event=[1, 0] * 10_000), "exposed + strata(pair)")
    assert fit.summary().hazard_ratio.item() == pytest.approx(3)
    assert fit.standard_errors.item() == pytest.approx(np.sqrt(1 / 3000 + 1 / 1000))


def test_equivalent_strata_formulas_give_equal_fits():
    rows = simulate_rows(1).assign(old=lambda rows: rows.family > 30)
    expected = fit_model(rows, "x + strata(site, old)")
    assert expected.baseline_hazard.index.names == ["site", "old", "time"]
    assert_fits_equal(fit_model(rows, "strata(site) + x + strata(family > 30)"), expected)
    assert_fits_equal(
        fit_model(rows.astype({"site": "category"}), "x + strata(site, old)"), expected
    )


def test_stratum_specific_effects_match_separate_fits():
    rows = simulate_rows(2)
    stratified_fit = fit_model(rows, "x:site + strata(site)")
    for site, stratum_rows in rows.groupby("site"):
        separate_fit = fit_model(stratum_rows, "x")
        assert stratified_fit.coefficients[f"x:site{site}"] == pytest.approx(separate_fit.beta[0])
        assert_allclose(
            stratified_fit.risk(stratum_rows, days=60), separate_fit.risk(stratum_rows, days=60)
        )


def test_predictor_constant_within_strata_is_aliased():
    """The predictor `level` is constant within each stratum (site), so it has no estimate.

    The stratum baselines absorb it, so adding it to `x` does not change the results for `x`.
    """
    rows = simulate_rows(3).assign(level=lambda rows: 3000.0 * (rows.site == "a"))
    with pytest.warns(UserWarning, match=r"aliased.*level"):
        actual = fit_model(
            rows.assign(x=rows.x + rows.level), "x + level + strata(site)", **ROBUST_OPTIONS
        )
    expected = fit_model(rows, "x + strata(site)", **ROBUST_OPTIONS)
    columns = ["coefficient", "standard_error", "hazard_ratio", "lower", "upper"]
    assert_allclose(
        actual.summary().loc["x", columns], expected.summary().loc["x", columns], rtol=1e-6
    )
    assert actual.summary().loc["level"].isna().all()


def test_stratum_without_events_does_not_change_fit():
    rows = simulate_rows(4)
    censored_rows = rows.head(30).assign(site="b2", event=0)
    fit = fit_model(pd.concat([rows, censored_rows]), cluster="family")
    assert_fits_equal(fit, fit_model(rows, cluster="family"))
    assert not fit.risk(censored_rows, days=50).any()  # the new stratum's baseline hazard is 0


def test_strata_only_model_gives_nelson_aalen_estimates():
    rows = pd.DataFrame({"time": [1, 2, 3, 1, 5], "event": 1, "site": list("aaabb")})
    fit = chariot.fit_cox(rows, "strata(site)")
    # Each event adds 1 / (number at risk) to the cumulative hazard of its site.
    site_a, site_b = np.cumsum([1 / 3, 1 / 2, 1]), np.cumsum([1 / 2, 1])
    assert_allclose(fit.baseline_hazard, [*site_a, *site_b])
    assert "No terms" in str(fit)


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_robust_results_are_invariant_to_case_weight_scale(example_rows, scale):
    scaled_fit = fit_model(
        example_rows.assign(weight=example_rows.weight * scale), **ROBUST_OPTIONS
    )
    assert_allclose(
        scaled_fit.summary(), fit_model(example_rows, **ROBUST_OPTIONS).summary(), rtol=1e-9
    )


def test_robust_variance_is_invariant_to_cluster_batch_size(monkeypatch):
    """Summing score residuals over 900 clusters in many small batches equals one large batch."""
    rows = simulate_rows(0, 1000).assign(family=np.arange(1000) % 900)
    expected = fit_model(rows, **ROBUST_OPTIONS)
    monkeypatch.setattr(influence, "MAX_BATCH_ELEMENTS", 1)
    # The batch size is now its minimum, the number of event times, so there are 3 or more batches.
    assert len(expected.event_times) < 900 / 2
    assert_fits_equal(fit_model(rows, **ROBUST_OPTIONS), expected)


def test_age_in_days_is_accepted_as_time_scale():
    """Adding 20,000 days to every start and stop time changes nothing.

    The times are then ages of 55 years or more. A horizon must be an age too, so 3,652 days (10
    years) is rejected.
    """
    rows = simulate_rows(0)
    age_scale_rows = rows.assign(start=rows.start + 20_000, stop=rows.stop + 20_000)
    assert_fits_equal(fit_model(age_scale_rows), fit_model(rows))
    assert_allclose(
        fit_model(age_scale_rows).risk(
            age_scale_rows[age_scale_rows.start > 20_010], 20_090, start="start"
        ),
        fit_model(rows).risk(rows[rows.start > 10], 90, start="start"),
    )
    with pytest.raises(chariot.InputError, match=r"horizon of 3652.*scale"):
        fit_model(age_scale_rows).risk(age_scale_rows, 3652)


def test_zero_start_equals_no_delayed_entry():
    rows = simulate_rows(0).assign(start=0)
    with_start = fit_model(rows, "x")
    without_start = fit_model(rows, "x", start=None)
    assert_fits_equal(with_start, without_start)
    assert_allclose(
        with_start.risk(rows, days=60, start=20), without_start.risk(rows, days=60, start=20)
    )


def to_timedelta_days(values):
    return pd.to_timedelta(values, unit="D")


@pytest.mark.parametrize(
    "convert_frame",
    [
        pl.from_pandas,
        lambda rows: rows.convert_dtypes(),
        lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: rows.assign(
            start=to_timedelta_days(rows.start), stop=to_timedelta_days(rows.stop)
        ),
        lambda rows: rows.assign(
            start=rows.start * (1 - 1e-13), family="F" + rows.family.astype(str)
        ),
    ],
    ids=["polars", "nullable", "arrow", "timedelta", "rounding error and string clusters"],
)
def test_fit_is_invariant_to_frame_type_and_dtypes(example_rows, convert_frame):
    converted = convert_frame(example_rows)
    expected = fit_model(example_rows, **ROBUST_OPTIONS)
    actual = fit_model(converted, case_weights=converted["weight"], cluster=converted["family"])
    assert_fits_equal(actual, expected)
    assert_allclose(
        actual.risk(converted, days=12, start="start"),
        expected.risk(example_rows, days=12, start="start"),
    )


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (
            {"start": lambda rows: rows.stop.where(rows.index < 2, 0)},
            {},
            "start.*before time.* 2 rows",
        ),
        ({"start": 98765}, {}, "start.*before time"),
        ({"start": -98765}, {}, "start.*0 or more"),
        ({"start": np.nan}, {}, "start.*missing"),
        ({"start": pd.Timestamp("2003-01-01")}, {}, "start.*dates"),
        ({"start": lambda rows: to_timedelta_days(rows.start)}, {}, "start and time.*durations"),
        ({"site": None}, {}, "site.*missing"),
        (
            {"family": lambda rows: rows.family.where(rows.index > 0)},
            ROBUST_OPTIONS,
            "cluster.*missing",
        ),
        ({"family": 98765}, ROBUST_OPTIONS, "one cluster"),
        ({"weight": 0}, ROBUST_OPTIONS, "case_weights.*above 0"),
        ({"weight": np.nan}, ROBUST_OPTIONS, "case_weights.*missing"),
        ({}, {"weights": "weight"}, "^weights.*counts.*case_weights"),
        ({}, {"weights": "family", "case_weights": "weight"}, "case_weights.*not both"),
        ({}, {"case_weights": [1.5, 2]}, "case_weights.*one value"),
        # The index of the weights is in the reverse order to that of the 60 rows.
        ({}, {"case_weights": pd.Series(1.5, index=range(59, -1, -1))}, "index.*orders"),
        ({}, {"cluster": ["family", "site"]}, "cluster.*one value"),
        ({}, {"cluster": "home"}, "column home"),
        ({}, {"time": "end", "event": "died"}, "column end, died"),
        ({}, {"start": np.zeros(60)}, "start.*name.*column"),
        ({}, {"formula": "x + strata(ward)"}, "column ward"),
        ({}, {"formula": "x * strata(site)"}, "strata.*interaction"),
    ],
)
def test_invalid_input_raises_without_exposing_patient_values(
    example_rows, overrides, options, message
):
    """Each case has invalid column values (`overrides`) or invalid fitting arguments (`options`).

    The error must match `message`, and must not quote patient data, represented by 98765.
    """
    with pytest.raises(chariot.InputError, match=message) as error:
        fit_model(example_rows.assign(**overrides), **options)
    assert "98765" not in str(error.value)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        pytest.param(
            lambda fit, rows: fit.risk(rows.assign(site="z"), 12),
            "site.*not seen",
            id="unknown stratum",
        ),
        pytest.param(
            lambda fit, rows: fit.risk(rows.drop(columns="site"), 12),
            "column site",
            id="no stratum column",
        ),
        pytest.param(
            lambda fit, rows: fit.risk(rows, rows.stop.max()),
            "horizon of.*follow-up.*stratum",
            id="horizon after a stratum's follow-up",
        ),
        pytest.param(
            lambda fit, rows: fit.risk(rows, 12, start=12),
            "start.*before.*horizon",
            id="start at horizon",
        ),
        pytest.param(
            lambda fit, rows: fit.compute_log_baseline(12),
            "stratum.*baseline_hazard",
            id="common baseline",
        ),
        pytest.param(
            lambda fit, rows: chariot.counterfactual_times(rows, None, fit.baseline_hazard),
            "baseline_hazard.*strata",
            id="counterfactual times",
        ),
    ],
)
def test_invalid_operations_on_stratified_fit_raise_input_error(example_rows, operation, message):
    with pytest.raises(chariot.InputError, match=message):
        operation(fit_model(example_rows), example_rows)


def test_impute_rejects_strata_in_formula(example_rows):
    with pytest.raises(chariot.InputError, match=r"only chariot\.fit_cox.*strata\(\)"):
        chariot.impute(example_rows.assign(time=example_rows.stop), FORMULA)


def test_robust_errors_warn_on_repeated_patid_without_cluster(example_rows):
    """Fractional weights imply robust errors, which would treat a patient's rows as independent."""
    later_rows = example_rows.assign(start=example_rows.stop, stop=example_rows.stop + 3)
    with pytest.warns(UserWarning, match=r'robust.*cluster="patid"'):
        fit_model(
            pd.concat([example_rows, later_rows]).assign(patid=[*range(60)] * 2),
            case_weights="weight",
        )


def add_patient(rows, periods, sites=None):
    """Give each row its own patient id, add one more patient, and shuffle the rows.

    The new patient has one row for each (start, stop] in `periods`, in the given strata (`sites`).
    """
    added_rows = pd.DataFrame(periods, columns=["start", "stop"]).assign(
        patid="P98765", event=0, x=0.5, flag=1, site=sites or "a"
    )
    return pd.concat([rows.assign(patid=rows.index.astype(str)), added_rows]).sample(
        frac=1, random_state=0
    )


@pytest.mark.parametrize("options", [{}, {"cluster": "patid"}], ids=["unclustered", "clustered"])
@pytest.mark.parametrize(
    ("periods", "overlap_count"),
    [
        pytest.param([(0, 5), (4, 9)], 1, id="partial"),
        pytest.param([(2, 5), (2, 5)], 1, id="duplicate"),
        pytest.param([(0, 9), (1, 2), (3, 4)], 2, id="nested"),
        pytest.param([(0, 3), (0, 6), (0, 9)], 2, id="same start"),
    ],
)
def test_overlapping_rows_of_one_patient_are_rejected(
    example_rows, periods, overlap_count, options
):
    """The error counts the overlapping rows, but must not quote the patient's id, P98765."""
    with pytest.raises(chariot.InputError, match=f"in {overlap_count} rows.*overlaps") as error:
        fit_model(add_patient(example_rows, periods), **options)
    assert "98765" not in str(error.value)


@pytest.mark.filterwarnings("error")
def test_adjacent_rows_and_gaps_are_not_overlaps(example_rows):
    """Add a patient with 3 rows to the 60 patients who have one row each.

    In floating point, 0.1 + 0.2 slightly exceeds 0.3, which must not count as an overlap.
    """
    rows = add_patient(example_rows, periods=[(0, 0.1 + 0.2), (0.3, 5), (7, 9)])
    # Without patient ids, there is no check for overlaps.
    assert_fits_equal(fit_model(rows), fit_model(rows.drop(columns="patid")))
    assert "61 patients in 63 rows" in str(fit_model(rows))


@pytest.mark.parametrize(
    "options", [{}, {"start": None, "formula": "x"}], ids=["different strata", "no start column"]
)
def test_simultaneous_rows_without_cluster_raise_warning(example_rows, recwarn, options):
    """One patient is at risk in two rows at once, which is valid only with `cluster`."""
    rows = add_patient(example_rows, [(0, 5), (0, 9)], sites=["a", "b"])
    fit_model(rows, cluster="patid", **options)
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"patid.*several rows"):
        fit_model(rows, **options)


def test_fit_repr_lists_event_codes(example_rows):
    assert "Event codes: 0 = censored (n = 12); 1 = the outcome (n = 48)\n" in str(
        fit_model(example_rows)
    )
    # 30 rows have code 1 and 15 have code 2. The frequency weight doubles both counts.
    rows = example_rows.assign(status=[0, 1, 1, 2] * 15, frequency=2)
    result = fit_model(rows, event="status", weights="frequency")
    expected = "1 = the outcome (n = 60); 2 = a competing event, treated as censored (n = 30)"
    assert expected in str(result)
    assert expected in result._repr_html_()


@pytest.mark.parametrize("method_name", ["__str__", "_repr_html_"])
@pytest.mark.parametrize(
    "substring", ["60 rows, 48 events", "2 strata", "-135.155", "from 20 clusters", "0.6868"]
)
def test_fit_repr_shows_coefficients_and_fit_details(example_rows, method_name, substring):
    # In R, the log-likelihood is -135.155, and the hazard ratio of `x` has a lower limit of 0.6868.
    fit = fit_model(example_rows, **ROBUST_OPTIONS)
    assert substring in getattr(fit, method_name)()


def test_fit_repr_states_when_standard_errors_are_not_robust(example_rows):
    assert "not robust" in str(fit_model(example_rows))


def test_infinite_coefficient_has_no_p_value(example_rows):
    """`flag` is 1 only in censored rows, so its coefficient tends to minus infinity."""
    with pytest.warns(UserWarning, match="infinity"):
        fit = fit_model(example_rows.assign(flag=1 - example_rows.event), **ROBUST_OPTIONS)
    assert fit.summary().p.isna().to_dict() == {"x": False, "flag": True}
    assert "Running to infinity: flag" in str(fit)


@pytest.mark.parametrize("strata", ["", " + strata(site)"], ids=["unstratified", "stratified"])
def test_fit_is_invariant_to_presorting_large_cohorts(monkeypatch, strata):
    """Large cohorts are sorted by time for speed. A size limit of 0 forces that on a small one."""
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"x": rng.normal(size=500), "flag": rng.integers(2, size=500)}).assign(
        start=rng.integers(0, 3, 500),
        time=rng.integers(3, 90, 500),
        event=rng.integers(2, size=500),
        site=rng.integers(4, size=500),
        family=rng.integers(99, size=500),
        weight=rng.uniform(1, 3, 500),
    )
    options = {"start": "start", "cluster": "family", "case_weights": "weight"}
    unsorted_fit = chariot.fit_cox(rows, "x * flag" + strata, **options)
    monkeypatch.setattr("chariot.stats.cox.risk_sets.MIN_EVENT_TIMES_FOR_SORTING", 0)
    sorted_fit = chariot.fit_cox(rows, "x * flag" + strata, **options)
    pd.testing.assert_frame_equal(sorted_fit.summary(), unsorted_fit.summary(), rtol=1e-9)
    np.testing.assert_allclose(
        sorted_fit.risk(rows, days=50), unsorted_fit.risk(rows, days=50), rtol=1e-9
    )
