"""Cross-validation, imputation within each part or fold, and the comparison of models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import roc_auc_score
from small_cohorts import add_outcome

import chariot
from chariot.analyses import schemas
from chariot.cohort import resampling
from chariot.cohort.patients import Cohort
from chariot.cohort.split_imputation import combine_imputations
from chariot.pipeline.groups import load_group
from chariot.pipeline.main_steps import validate_model
from chariot.processes import run_tasks
from chariot.report.release import migrate_tables
from chariot.report.sections.design import describe_design_caveat
from chariot.stats.imputation.mice import ImputedValues
from chariot.validation.cross_validation import assign_stratified_folds, fit_folds

FAST_IMPUTATION = {"chains": 2, "iterations": 2}
THREE_FOLDS = {"design": "cross_validation", "folds": 3, "repeats": 1}


def simulate_cohort(row_count=400, missing_proportion=0.0, seed=0):
    """Simulate patients whose hazard depends on `age` and `marker`, but not on `noise`."""
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["age", "marker", "noise"])
    patients = add_outcome(patients, 0.06 * np.exp(0.5 * patients.age + patients.marker), rng)
    return patients.assign(
        marker=patients.marker.mask(rng.random(row_count) < missing_proportion),
        site=np.arange(row_count) % 3,
        patid=[f"{row:04d}" for row in range(row_count)],  # keeps the rows in order when sorted
    )


def develop_model(patients, formula="age + marker", **sections):
    defaults = {"split": THREE_FOLDS, "imputation": FAST_IMPUTATION, "validation": {"years": [5]}}
    return chariot.develop(patients, formula, **defaults | sections)


def load_group_data(results):
    """Return the cohort, imputations and fit behind `results`."""
    (job,) = validate_model.list_jobs(results._runner.graph.runs, "main")
    return load_group(*results._runner.build_arguments(job))


def reverse_outcomes(patients, mask):
    """Return `patients` with the outcomes of those in `mask` dealt out in reverse order."""
    changed = patients.copy()
    changed.loc[mask, ["time", "event"]] = patients.loc[mask, ["time", "event"]].to_numpy()[::-1]
    return changed


@pytest.mark.parametrize("seed", range(20))
def test_folds_are_balanced_in_size_and_in_each_event_status(seed):
    rng = np.random.default_rng(seed)
    row_count, fold_count = rng.integers(20, 300), rng.integers(2, 11)
    patients = pd.DataFrame(
        {"time": rng.integers(1, 20, row_count), "event": rng.integers(3, size=row_count)}
    )
    folds = assign_stratified_folds(Cohort(patients, pd.DataFrame()), fold_count, rng)
    assert np.ptp(np.bincount(folds, minlength=fold_count)) <= 1
    # A status can start and end part-way through a block of `fold_count` patients.
    assert np.ptp(pd.crosstab(folds, patients.event).to_numpy(), axis=0).max() <= 2


def test_out_of_fold_auc_matches_statsmodels_and_scikit_learn():
    patients = simulate_cohort().drop(columns="time")
    results = develop_model(patients, model={"family": "logistic"}, validation={})
    x = sm.add_constant(patients[["age", "marker"]])
    risks = np.empty(len(patients))
    for fit in fit_folds(load_group_data(results)):
        rows = fit.fold.rows
        model = sm.Logit(patients.event.drop(rows), x.drop(rows)).fit(disp=False)
        risks[rows] = model.predict(x.iloc[rows])
    estimates = results.measures.set_index("measure").estimate
    assert estimates["auc"] == pytest.approx(roc_auc_score(patients.event, risks), abs=1e-6)
    assert estimates["brier"] == pytest.approx(np.mean((patients.event - risks) ** 2), abs=1e-6)


@pytest.mark.parametrize("timing", ["within_validation", "before_split"])
@pytest.mark.parametrize("part", ["development", "validation"])
def test_one_part_s_outcomes_do_not_reach_the_other_s_imputations(part, timing):
    """Changing the other part's outcomes changes this part's values only with `before_split`."""
    patients = simulate_cohort(missing_proportion=0.3)
    sections = {"split": {"design": "random"}, "imputation": FAST_IMPUTATION | {"timing": timing}}
    original = load_group_data(develop_model(patients, **sections))
    is_other_part = original.get_split().is_development != (part == "development")
    changed = load_group_data(develop_model(reverse_outcomes(patients, is_other_part), **sections))
    before, after = (data.read_imputed(part)[0].patients.marker for data in (original, changed))
    assert before.equals(after) == (timing == "within_validation")


def test_a_cluster_s_outcomes_do_not_reach_the_model_that_predicts_it():
    """Site 0 never records `marker`, so its values are imputed from the other sites' predictors."""
    patients = simulate_cohort(missing_proportion=0.2)
    patients.loc[patients.site == 0, "marker"] = np.nan
    split = {"design": "clusters", "by": "site"}
    before, after = (
        fit_folds(load_group_data(develop_model(table, split=split)), slice(1))[0]
        for table in (patients, reverse_outcomes(patients, patients.site == 0))
    )
    assert before.fit_result.equation.fits == after.fit_result.equation.fits
    assert before.imputations[0].values_by_variable["marker"].count() == np.sum(patients.site == 0)


def test_results_do_not_depend_on_jobs_or_processes(monkeypatch):
    patients = simulate_cohort(missing_proportion=0.2)
    monkeypatch.setattr(resampling, "MIN_PARALLEL_SECONDS", 0)
    tables = []
    for process_count, job_count in (("1", 3), ("2", 1)):
        monkeypatch.setenv("NUMBA_NUM_THREADS", process_count)
        tables.append(develop_model(patients, computing={"fold_jobs": job_count}).measures)
    pd.testing.assert_frame_equal(*tables)


def test_error_in_a_worker_process_reaches_the_caller():
    def fail():
        raise chariot.InputError("too few events")

    with pytest.raises(chariot.InputError, match="too few events"):
        run_tasks([int, fail], process_count=2, description="tasks")


def test_combined_trace_describes_all_imputed_values():
    parts = [pd.Series([1.0, 2, 6]), pd.Series([10.0, 14], index=[1, 2])]
    imputations = [
        ImputedValues(
            {"x": values},
            pd.DataFrame(
                [{"variable": "x", "sweep": 1, "mean": values.mean(), "sd": values.std()}]
            ),
        )
        for values in parts
    ]
    is_even = np.arange(6) % 2 == 0
    combined = combine_imputations(imputations, [is_even, ~is_even])
    values = combined.values_by_variable["x"]
    assert values.to_dict() == {0: 1, 2: 2, 3: 10, 4: 6, 5: 14}
    assert combined.trace[["mean", "sd"]].iloc[0].tolist() == pytest.approx(
        [values.mean(), values.std()]
    )


def test_bootstrap_design_cross_validates_net_benefit_and_extends_its_intervals():
    patients = simulate_cohort()
    cross_validated = develop_model(patients)
    bootstrap = develop_model(
        patients, split=THREE_FOLDS | {"design": "bootstrap"}, bootstrap={"samples": 5}
    )
    curves = [results.tables["decision_curve"] for results in (bootstrap, cross_validated)]
    pd.testing.assert_frame_equal(*curves)
    outer, inner = (
        results.measures.set_index("measure").loc[["harrell_c", "slope"]]
        for results in (bootstrap, cross_validated)
    )
    assert (outer.lower <= inner.lower).all() and (outer.upper >= inner.upper).all()


@pytest.mark.parametrize("split", [THREE_FOLDS, {"design": "random"}], ids=["folds", "random"])
def test_comparison_is_the_difference_between_the_models_measures(split):
    patients = simulate_cohort(row_count=2000, missing_proportion=0.1)
    base, extended = (develop_model(patients, f, split=split) for f in ("age", "age + marker"))
    differences = chariot.compare_models({"base": base, "extended": extended})
    gain = differences.set_index("measure").loc["harrell_c"]
    base_c, extended_c = (
        results.measures.set_index("measure").estimate["harrell_c"] for results in (base, extended)
    )
    assert (gain.model, gain.reference) == ("extended", "base")
    # Each model's own C is pooled over imputations on the logit scale, which differs very little.
    assert gain.estimate == pytest.approx(extended_c - base_c, abs=1e-3)
    assert gain.lower > 0


@pytest.mark.parametrize(
    ("row_count", "sections", "message"),
    [
        (400, {"split": THREE_FOLDS | {"seed": 2}}, "differ in split"),
        (400, {"validation": {"years": [4]}}, "differ in validation.years"),
        (400, {"imputation": {"timing": "before_split"}}, "differ in imputation.timing"),
        (400, {"imputation": {"use_outcome": False}}, "differ in imputation.use_outcome"),
        (390, {}, "different patients"),
    ],
)
def test_comparison_rejects_unpaired_results(row_count, sections, message):
    patients = simulate_cohort()
    results = {"a": develop_model(patients), "b": develop_model(patients[:row_count], **sections)}
    with pytest.raises(chariot.InputError, match=message):
        chariot.compare_models(results)


@pytest.mark.parametrize("has_competing_events", [False, True])
def test_rescaled_follow_up_does_not_depend_on_the_folds(has_competing_events):
    """Site 0 has no event of either kind, but its patients' treatment changes must still count."""
    patients = simulate_cohort()
    if has_competing_events:
        patients.loc[(patients.event == 1) & (patients.noise > 0), "event"] = 2
    patients.loc[patients.site == 0, "event"] = 0
    changes = patients[["patid"]].assign(day=100, exposure="drug", status="on")
    by_site, by_fold = (
        develop_model(
            patients,
            changes=changes[patients.time > 100],
            model={"effects": {"drug": {"ratio": 0.5, "scale": "hazard"}}},
            split=split,
        )
        .predict_validation_patients("all")[1][0]
        .outcomes
        for split in ({"design": "clusters", "by": "site"}, THREE_FOLDS)
    )
    np.testing.assert_array_equal(by_site.time, by_fold.time)
    np.testing.assert_array_equal(by_site.status, by_fold.status)


def test_bootstrap_release_without_cross_validation_is_redrawn_as_apparent():
    """Before version 0.2.0, the bootstrap design's curves were apparent, and must still say so."""
    stored = {
        schemas.DESIGN: pd.DataFrame({"design": ["bootstrap"]}),
        schemas.CORRECTION: pd.DataFrame({"key": ["auc"], "corrected": [0.7]}),
    }
    assert "are apparent" in describe_design_caveat(migrate_tables(stored, list(stored)))
    stored[schemas.CORRECTION]["cross_validated"] = 0.69
    assert "cross-validation" in describe_design_caveat(migrate_tables(stored, list(stored)))
