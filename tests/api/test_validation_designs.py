"""Bootstrap, temporal and cluster validation and ridge penalties, against known values."""

import numpy as np
import pandas as pd
import pytest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import chariot
from chariot.cohort.patients import Cohort
from chariot.stats.meta_analysis import fit_random_effects
from chariot.study.loading import load_study
from chariot.synthetic.tables import simulate_tables

NOISE_COLUMNS = [f"z{index}" for index in range(24)]
FORMULA = " + ".join(["x", *NOISE_COLUMNS])
ONE_YEAR_CONFIG = {"validation": {"years": [1]}}


def simulate_cohort(size, seed):
    """Simulate survival to day 400, with a log hazard ratio of 0.6 for `x` and 24 noise columns."""
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame(rng.normal(size=(size, 25)), columns=["x", *NOISE_COLUMNS])
    days = np.ceil(rng.exponential(900 * np.exp(-0.6 * patients.x)))
    return patients.assign(time=days.clip(max=400), event=1 * (days <= 400))


def get_estimates(results):
    return results.measures.set_index("measure").estimate


@pytest.mark.long
def test_bootstrap_correction_approaches_external_performance():
    """For Harrell's C and the calibration slope, correction removes over half of the optimism.

    The models overfit 25 predictors to 350 patients. Results are averaged over 6 simulations.
    """
    external_cohort = simulate_cohort(10_000, 0)
    rows = []
    for seed in range(1, 7):
        results = chariot.develop(
            simulate_cohort(350, seed),
            FORMULA,
            split={"design": "bootstrap"},
            bootstrap={"samples": 15},
            **ONE_YEAR_CONFIG,
        )
        apparent = results.tables["optimism_correction"].set_index("measure").apparent
        corrected = get_estimates(results)
        external = get_estimates(chariot.validate(results.model, external_cohort, years=1))
        rows.append(
            [estimates[["harrell_c", "slope"]] for estimates in (apparent, corrected, external)]
        )
    apparent, corrected, external = np.mean(rows, axis=0)
    # There must be optimism to remove: over 0.04 in C, and over 0.25 in the slope.
    assert (apparent - external > [0.04, 0.25]).all()
    assert (np.abs(corrected - external) < (apparent - external) / 2).all()


def test_ridge_improves_external_and_bootstrap_corrected_slopes():
    """With 25 predictors and 350 patients, ridge restores an external calibration slope near 1."""
    external_cohort = simulate_cohort(10_000, 0)
    slopes = []
    for seed in range(1, 7):
        fits = [
            chariot.develop(
                simulate_cohort(350, seed),
                FORMULA,
                model={"penalty": penalty},
                split={"design": "bootstrap"},
                bootstrap={"samples": 8},
                **ONE_YEAR_CONFIG,
            )
            for penalty in (None, "ridge")
        ]
        slopes.append(
            [
                get_estimates(chariot.validate(fit.model, external_cohort, years=1))["slope"]
                for fit in fits
            ]
        )
    # Use the median: the slope is right-skewed, as it is unbounded for large penalties.
    unpenalised_slope, ridge_slope = np.median(slopes, axis=0)
    assert unpenalised_slope < 0.7
    assert ridge_slope == pytest.approx(1, abs=0.2)
    # The bootstrap-corrected slopes of the last simulated cohort also show the improvement.
    unpenalised_fit, ridge_fit = fits
    assert get_estimates(ridge_fit)["slope"] > get_estimates(unpenalised_fit)["slope"] + 0.15


@pytest.mark.parametrize("seed", [1, 4])
def test_ridge_penalty_maximises_cross_validated_likelihood(seed):
    """The chosen penalty beats half and double its value, in an independent cross-validation."""
    patients = simulate_cohort(350, seed)
    fold = np.arange(350) % 10
    x = patients[["x", *NOISE_COLUMNS]].to_numpy()
    time = patients.time
    event = patients.event == 1

    def compute_log_likelihood(beta, rows):
        """Return the Breslow log partial likelihood of the patients in the mask `rows`."""
        eta = x[rows] @ beta
        days = time[rows].to_numpy()
        return np.sum((eta - np.log((days >= days[:, None]) @ np.exp(eta)))[event[rows]])

    def cross_validate_likelihood(penalty):
        """Return the 10-fold cross-validated log partial likelihood.

        Each fold adds the log likelihood of all patients minus that of the training patients.
        """
        all_rows = np.ones(350, bool)
        total = 0
        for training_mask in (fold != index for index in range(10)):
            fit = CoxPHSurvivalAnalysis(alpha=penalty)
            beta = fit.fit(
                x[training_mask], Surv.from_arrays(event[training_mask], time[training_mask])
            ).coef_
            total += compute_log_likelihood(beta, all_rows) - compute_log_likelihood(
                beta, training_mask
            )
        return total

    results = chariot.develop(
        patients,
        FORMULA,
        model={"penalty": "ridge"},
        split={"design": "bootstrap"},
        bootstrap={"samples": 2},
        **ONE_YEAR_CONFIG,
    )
    penalty = results.model.equations["all"].penalty
    assert cross_validate_likelihood(penalty) > max(
        cross_validate_likelihood(penalty / 2), cross_validate_likelihood(penalty * 2)
    )


def test_a_ridge_fit_matches_scikit_survival():
    patients = simulate_cohort(500, 1)
    equation = chariot.develop(
        patients,
        FORMULA,
        model={"penalty": "ridge"},
        split={"design": "bootstrap"},
        **ONE_YEAR_CONFIG,
    ).model.equations["all"]
    x = patients[["x", *NOISE_COLUMNS]]
    # chariot penalises standardised coefficients, so scale the penalty by each column's variance.
    reference_fit = CoxPHSurvivalAnalysis(
        alpha=equation.penalty * x.var(ddof=0).to_numpy(), ties="efron", tol=1e-12
    )
    reference_fit.fit(x, Surv.from_arrays(patients.event == 1, patients.time))
    assert equation.coefficients == pytest.approx(reference_fit.coef_, abs=1e-6)


@pytest.mark.parametrize("as_dates", [False, True])
def test_temporal_split_develops_on_earlier_patients_only(as_dates):
    """Patients up to 2004 are used for development, and later patients for validation."""
    earlier_patients = simulate_cohort(1500, 1).assign(Year=2004)
    later_patients = simulate_cohort(1000, 2).assign(Year=2005)
    patients = pd.concat([earlier_patients, later_patients], ignore_index=True)
    cut = 2004
    if as_dates:
        patients = patients.assign(Year=pd.to_datetime(patients.Year.astype(str) + "-12-31"))
        cut = "2004-12-31"
    results = chariot.develop(
        patients, "x", split={"design": "temporal", "by": "Year", "cut": cut}, **ONE_YEAR_CONFIG
    )
    assert results.coefficients.estimate[0] == pytest.approx(
        chariot.fit_cox(earlier_patients, "x").beta[0]
    )
    external_results = chariot.validate(results.model, later_patients, years=1)
    pd.testing.assert_series_equal(get_estimates(results), get_estimates(external_results))


@pytest.mark.long
def test_cluster_cross_validation_recovers_between_region_heterogeneity(tmp_path):
    """Leave-one-region-out validation recovers simulated differences in baseline hazard.

    Ten regions have log hazard ratios from −0.4 to 0.4. These should appear as between-region
    standard deviation (tau) in the observed/expected ratio, but not in the calibration slope.
    """
    regions = load_study().synthetic.region_effects
    effects = dict(zip(regions, np.exp(np.linspace(-0.4, 0.4, 10)).tolist(), strict=True))
    synthetic = {
        "people": 150_000,
        "hazard_multiplier": 2,
        "missingness": 0,
        "drop_in": "none",  # nobody starts treatment during follow-up
        "region_effects": effects,
    }
    patients = simulate_tables(load_study({"synthetic": synthetic}).synthetic).patients
    formula = "sex + caltime + rcs(age, 4) + age * (sbp + smoking + diabetes + imd) + ethnicity"
    results = chariot.develop(
        patients,
        formula,
        split={"design": "clusters", "by": "region"},
        bootstrap={"samples": 0},
        validation={"years": [5]},
    )
    by_cluster = results.tables["cluster_performance"].query("measure == 'observed_over_expected'")
    pooled = results.tables["pooled_clusters"].set_index("measure")
    true_log_effects = np.log(by_cluster.cluster.map(effects))
    assert np.corrcoef(true_log_effects, np.log(by_cluster.estimate))[0, 1] > 0.9
    # tau should be near the SD of the true effects, because two small biases roughly cancel:
    # - upward: each region is compared with the mean of the other nine, not of all ten;
    # - downward: O/E is a risk ratio, which is closer to 1 than the hazard ratio.
    assert pooled.tau["observed_over_expected"] == pytest.approx(true_log_effects.std(), rel=0.15)
    assert pooled.tau["slope"] < 0.05
    ratio = pooled.loc["observed_over_expected"]
    assert by_cluster.estimate.between(ratio.prediction_lower, ratio.prediction_upper).all()
    # `release` writes the report and returns its path.
    assert "never saw their cluster" in results.release(tmp_path / "release").read_text()
    assert (tmp_path / "release/figures/clusters_5_years_everyone.png").exists()


def test_cluster_risks_are_predicted_out_of_sample():
    """Each centre's risks come from a fit to the other centres; the final model uses all three."""
    patients = simulate_cohort(1500, 1).assign(centre=np.arange(1500) % 3)
    results = chariot.develop(
        patients, "x + z0", split={"design": "clusters", "by": "centre"}, **ONE_YEAR_CONFIG
    )
    risks = pd.concat(
        pd.Series(
            chariot.fit_cox(patients.drop(cluster_rows.index), "x + z0").risk(cluster_rows, 365)
        )
        for _, cluster_rows in patients.groupby("centre")
    )
    assert get_estimates(results)["mean_risk"] == pytest.approx(risks.mean())
    assert 'Report the values in tables["pooled_clusters"]' in repr(results)
    assert results.coefficients.estimate.tolist() == pytest.approx(
        chariot.fit_cox(patients, "x + z0").beta
    )


def test_random_effects_match_metafor():
    """The expected estimate, confidence limits and tau come from R's metafor package."""
    pooled = fit_random_effects(
        np.array([0.1, 0.35, -0.2, 0.5, 0.05, 0.42]), np.array([0.1, 0.15, 0.12, 0.2, 0.08, 0.11])
    )
    assert [pooled.estimate, pooled.lower, pooled.upper, pooled.tau] == pytest.approx(
        [0.18239656, -0.09013789, 0.45493101, 0.22284219], abs=1e-6
    )
    # 2.776445 is the 97.5% quantile of t with 4 degrees of freedom; 0.106 is the standard error.
    assert pooled.prediction_upper == pytest.approx(
        0.18239656 + 2.776445 * np.hypot(0.22284219, 0.10602053), abs=1e-5
    )
    assert fit_random_effects(np.full(4, 0.3), np.full(4, 0.1)).tau == 0


def test_homogeneous_clusters_have_tau_of_exactly_0():
    """The estimates vary far less than their standard errors, so tau is 0, not merely small."""
    rng = np.random.default_rng(1)
    taus = [
        fit_random_effects(rng.normal(0.6, 0.02, 5), rng.uniform(0.1, 0.15, 5)).tau
        for _ in range(200)
    ]
    assert not any(taus)


def test_bootstrap_sample_repeats_treatment_changes_with_each_patient():
    """A patient drawn twice gets two copies of their treatment changes.

    In `changes`, `row` is the patient's row number, so it is renumbered in the sample.
    """
    patients = pd.DataFrame({"time": [10, 20, 30], "event": 0})
    changes = pd.DataFrame(
        {
            "row": [0, 0, 1, 2],
            "day": [1, 2, 3, 4],
            "exposure": "drug",
            "status": ["on", "off", "on", "on"],
        }
    )
    # The array holds counts: draw the first patient twice, the second never and the third once.
    sample = Cohort(patients, changes).repeat_patients(np.array([2, 0, 1]))
    assert sample.time.tolist() == [10, 10, 30]
    assert sample.changes[["row", "day"]].to_numpy().tolist() == [
        [0, 1],
        [0, 2],
        [1, 1],
        [1, 2],
        [2, 4],
    ]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"design": "temporal", "by": "z1"}, "`cut`.*temporal"),
        ({"by": "z1"}, "`by`.*design"),
        ({"design": "temporal", "by": "z1", "cut": 99}, r"split\.cut: .*z1 .*one side.* 99"),
        ({"design": "temporal", "by": "z1", "cut": "2010-01-01"}, r"split\.cut .*numbers.*dates"),
        ({"design": "clusters", "by": "hospital"}, r"split\.by: .*column hospital"),
        ({"design": "clusters", "by": "z1"}, r"split\.by: z1 .*3 to 200 levels"),
        ({"design": "clusters", "by": "x"}, r"split\.by: .*formula"),
    ],
)
def test_invalid_split_design_raises_input_error(split, message):
    with pytest.raises(chariot.InputError, match=message):
        chariot.develop(simulate_cohort(500, 1), "x", split=split, **ONE_YEAR_CONFIG)
