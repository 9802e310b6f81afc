"""Imputation of missing baseline exposures from later records, in simulated cohorts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from chariot.cohort.baseline_evidence import compute_baseline_evidence
from chariot.cohort.imputed import run_imputations
from chariot.cohort.patients import Cohort
from chariot.study.loading import load_study

LEVELS = np.array(["never", "ex", "current"])
# By baseline level: the yearly rate of change, and the index of the level after the change.
YEARLY_CHANGE_RATES = np.array([0.01, 0.1, 0.2])
NEXT_LEVEL = np.array([2, 2, 1])


def simulate_smoking_cohort(yearly_recording_rate, size=20_000):
    """Return a cohort with 40% of baseline smoking missing, and the true baseline levels.

    Each patient has at most one smoking record during follow-up, whichever comes first of:
    - a change of smoking status;
    - a record of unchanged status, at `yearly_recording_rate` (only if the baseline is missing).
    """
    rng = np.random.default_rng(0)
    age = rng.normal(size=size)
    # An ordinal logistic model of age gives each patient's index in `LEVELS`: never, ex, current.
    true_levels = np.digitize(age + rng.logistic(size=size), [0, 1])
    is_missing = rng.random(size) < 0.4
    change_day = rng.exponential(365 / YEARLY_CHANGE_RATES[true_levels])
    recording_day = np.where(is_missing, rng.exponential(365 / yearly_recording_rate, size), np.inf)
    time = rng.integers(100, 3000, size)
    day = np.ceil(np.minimum(change_day, recording_day))
    status = LEVELS[np.where(change_day < recording_day, NEXT_LEVEL[true_levels], true_levels)]
    changes = pd.DataFrame(
        {"row": range(size), "day": day, "exposure": "smoking", "status": status}
    )
    smoking = pd.Series(pd.Categorical(LEVELS[true_levels], ["current", "never", "ex"]))
    patients = pd.DataFrame({"time": time, "event": rng.integers(2, size=size), "age": age})
    return Cohort(patients.assign(smoking=smoking.mask(is_missing)), changes[day < time]), smoking


def replace_records(cohort, exposure, records):
    """Return `cohort` with all follow-up records of some patients replaced by one of `exposure`.

    `records` maps a patient's row index to the new record's (day, exposure level).
    """
    rows = [(row, day, exposure, status) for row, (day, status) in records.items()]
    other_changes = cohort.changes[~cohort.changes.row.isin(records)]
    changes = pd.concat([other_changes, pd.DataFrame(rows, columns=other_changes.columns)])
    return Cohort(cohort.patients, changes.sort_values("row"))


def impute_cohort(cohort, formula="age + smoking", **settings):
    """Return the patients table after one imputation, with the given `imputation` settings."""
    imputation = {"auxiliary": "", "iterations": 4, **settings}
    # There are no auxiliary variables. An empty `by` puts all patients in one group, called "all".
    study = load_study({"by": [], "imputation": imputation})
    study = study.model_copy(update={"model": study.model.model_copy(update={"formula": formula})})
    imputations = run_imputations(cohort, study, group="all", indices=range(1))
    return next(imputations).fill_missing(cohort.patients)


@pytest.mark.parametrize(
    ("method", "yearly_recording_rate"),
    [
        pytest.param("matching", 0.5, id="most baselines are confirmed"),
        pytest.param("matching", 1e-9, id="only changes are recorded"),
        pytest.param("miceforest", 0.5, id="random forests"),
        pytest.param("smcfcs", 0.5, id="SMC-FCS"),
    ],
)
def test_imputed_levels_match_true_distribution_by_first_record(method, yearly_recording_rate):
    """Group the patients with missing baseline smoking by their first later smoking record.

    Within each group, the imputed and the true baseline levels should have the same distribution.
    """
    cohort, true_levels = simulate_smoking_cohort(yearly_recording_rate)
    first_status = cohort.changes.status.reindex(true_levels.index, fill_value="none")
    is_missing = cohort.patients.smoking.isna()
    actual, expected = (
        pd.crosstab(first_status[is_missing], values[is_missing], normalize="index")
        for values in (impute_cohort(cohort, method=method).smoking, true_levels)
    )
    assert_allclose(actual, expected, atol=0.05)
    if "never" in actual.index:
        assert actual.loc["never", "never"] == 1  # no level changes to never


def test_baseline_likelihood_for_records_on_day_0_and_after_follow_up():
    """Check the likelihood of each baseline smoking level (never, ex, current) given one record.

    Four patients have a missing baseline level and are followed for 100 days.

    - One has a record on day 0, which determines the level.
    - The others have a record on day 150. A record after follow-up is used only as evidence of ever
      having smoked, so "ex" and "current" give the same likelihoods.
    """
    cohort, _ = simulate_smoking_cohort(yearly_recording_rate=0.5)
    rows = np.flatnonzero(cohort.patients.smoking.isna())[:4]
    cohort.patients.loc[rows, "time"] = 100
    records = [(0, "ex"), (150, "never"), (150, "ex"), (150, "current")]
    cohort = replace_records(cohort, "smoking", dict(zip(rows, records, strict=True)))
    likelihood = compute_baseline_evidence(cohort, use_follow_up=True)["smoking"][LEVELS]
    given_ex_on_day_0, given_never, given_ex, given_current = likelihood.to_numpy()[:4]
    assert list(given_ex_on_day_0) == [0, 1, 0]
    assert list(given_never > 0) == [True, False, False]
    assert_allclose(given_ex, given_current)
    # exp(-rate * time) is the probability of no change in 100 days. The factor 0.01 / 0.51 is the
    # probability that a never-smoker starts smoking (yearly rate 0.01) before being recorded as a
    # never-smoker (yearly rate 0.5).
    expected = [0.01 / 0.51, 1, 1] * np.exp(-YEARLY_CHANGE_RATES * 100 / 365)
    assert_allclose(given_ex, expected, atol=0.01)


def test_follow_up_records_are_ignored_when_use_outcome_is_false():
    """With `use_outcome=False`, removing the later smoking records leaves imputations unchanged."""
    # 0.5 smoking records per patient-year, and 2,000 patients.
    cohort, _ = simulate_smoking_cohort(0.5, 2000)
    cohort_without_changes = Cohort(cohort.patients, cohort.changes[:0])
    imputed_tables = [
        impute_cohort(variant, use_outcome=False) for variant in (cohort, cohort_without_changes)
    ]
    pd.testing.assert_frame_equal(*imputed_tables)


def test_status_outside_predictor_levels_is_never_imputed():
    """Follow-up records still say "ex" after that level is removed from the baseline predictor."""
    # 0.5 smoking records per patient-year, and 2,000 patients.
    cohort, _ = simulate_smoking_cohort(0.5, 2000)
    cohort.patients["smoking"] = cohort.patients.smoking.cat.remove_categories("ex")
    assert set(impute_cohort(cohort).smoking) == {"never", "current"}


@pytest.mark.parametrize("method", ["matching", "smcfcs", "miceforest"])
def test_imputed_drug_indicator_agrees_with_day_0_record(method):
    """Statin use is missing for the first 200 of 600 patients, but can be imputed exactly.

    Every user has a record of being "on" the drug on day 0, so a patient without one is a non-user.
    """
    cohort, _ = simulate_smoking_cohort(yearly_recording_rate=0.5, size=600)
    is_treated = cohort.patients.index % 3 == 0
    cohort.patients["statin"] = np.where(cohort.patients.index < 200, np.nan, is_treated)
    cohort = replace_records(cohort, "statin", dict.fromkeys(np.flatnonzero(is_treated), (0, "on")))
    assert (impute_cohort(cohort, "age + statin", method=method).statin == is_treated).all()
