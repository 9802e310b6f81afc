"""Disclosure control: subtracting released (published) values must not reveal a count under 10."""

import re

import numpy as np
import pandas as pd
import pytest
from small_cohorts import add_outcome, develop_model, read_released_table

import chariot
from chariot.analyses.predictor_summaries import compute_typical_values

END_DAY = 1870  # shortly after the longest horizon


@pytest.fixture(scope="module")
def patients():
    """Return 700 patients with no censoring before 5 years, and several small counts.

    Stage D has 4 events, and fewer than 10 events occur after 5 years (1,826 days).
    """
    rng = np.random.default_rng(3)
    row_count = 700
    predictors = pd.DataFrame(
        {
            "patid": np.arange(row_count),
            "age": rng.uniform(40, 80, row_count).round(1),
            "stage": rng.choice(list("ABC"), row_count, p=[0.5, 0.3, 0.2]),
            "smoker": np.where(np.arange(row_count) < 20, np.nan, rng.binomial(1, 0.2, row_count)),
        }
    )
    hazard = 0.08 * np.exp(0.04 * (predictors.age - 60))
    patients = add_outcome(predictors, hazard, rng, [END_DAY / 365.25] * 2)
    for event, count in ((1, 4), (0, 30)):
        patients.loc[patients.index[patients.event == event][-count:], "stage"] = "D"
    assert 0 < patients.query("time > 1826").event.sum() < 10
    return patients


@pytest.fixture(scope="module")
def results(patients):
    """Develop a model, validated at 4, 4.9 and 5 years. Only 3 patients change treatment."""
    changed_ids = patients.patid[patients.time > 400][:3]
    return develop_model(
        patients,
        "age + stage + smoker",
        changes=pd.DataFrame({"patid": changed_ids, "day": 99, "exposure": "drug", "status": "on"}),
        model={"effects": {"drug": {"ratio": 0.7, "scale": "hazard"}}},
        imputation={"chains": 2, "iterations": 2},
        validation={"years": [4, 4.9, 5], "subgroups": [{"by": "stage"}]},
    )


@pytest.fixture(scope="module")
def release(results, tmp_path_factory):
    """Export `results` for publication, with disclosure control, and return the directory."""
    return results.release(tmp_path_factory.mktemp("release")).parent


def test_variance_of_next_smallest_level_is_withheld_in_every_output(release):
    """Stage D has 4 events, and stage C has the next fewest.

    The variance of C's coefficient would reveal C's event count, and subtraction from the total
    would then reveal D's. C's standard error, interval and covariances are therefore withheld.
    """
    coefficients = read_released_table(release, "coefficients").set_index("term")
    assert coefficients.estimate[["stageB", "stageC"]].notna().all()
    assert coefficients.standard_error.dropna().index.tolist() == ["age", "stageB", "smoker"]
    ratios = read_released_table(release, "hazard_ratios")
    assert ratios[ratios.contrast.str.endswith(": C")].lower.isna().all()
    subgroups = read_released_table(release, "subgroup_performance").query("years == 5")
    assert set(subgroups.dropna(subset="estimate").level) == {"A", "B"}
    equation = chariot.load_model(release / "model.json").equations["all"]
    assert not equation.covariance[equation.terms.column_names.index("stageC")].any()


def test_shorter_horizon_is_withheld_if_few_events_separate_two_horizons(release):
    """With no censoring, an observed risk gives the exact number of events.

    Fewer than 10 occur between 4.9 and 5 years, so results at 4.9 years are not published.
    """
    observed = read_released_table(release, "performance").query("key == 'observed'")
    assert observed.dropna(subset="estimate").years.tolist() == [4, 5]
    assert set(read_released_table(release, "decision_curve").years) == {4, 5}


def test_risk_groups_do_not_reveal_events_between_horizons(release):
    """Some risk group has under 10 events between 4 and 5 years, so only 5 years is published."""
    assert set(read_released_table(release, "calibration_groups").years) == {5}


def test_calibration_figure_is_drawn_without_withheld_groups(release):
    """In the published directory `release`, calibration by risk group is withheld at 4 years.

    The calibration plot is still drawn, and the report explains the omission.
    """
    assert (release / "figures" / "calibration_4_years.png").exists()
    assert "Grouped calibration is withheld" in (release / "report.html").read_text()


def test_withheld_measure_is_not_reported_as_not_estimable(release):
    """The findings distinguish estimates hidden by disclosure control from failed ones."""
    findings = (release / "findings.txt").read_text()
    assert "Some measures are withheld" in findings
    assert "were not estimable" not in findings


def test_total_events_do_not_reveal_events_after_horizon(release):
    """Fewer than 10 events occur after the 5-year horizon.

    Subtraction from the total number of events would reveal that count, so the overall event
    percentage and incidence rate are not published.
    """
    characteristics = read_released_table(release, "characteristics")
    assert characteristics.query("variable == 'Outcome'").percent.isna().all()
    assert read_released_table(release, "incidence").rate.isna().all()


def test_summary_does_not_show_a_withheld_total_as_a_small_count(release):
    """The total event count is large but is hidden, so it must read "withheld" and not "<10"."""
    assert re.search("Events in all follow-up +withheld", (release / "findings.txt").read_text())


@pytest.mark.parametrize("name", ["weights", "route_performance", "imputation_trace"])
def test_a_table_that_would_give_a_small_count_is_withheld(results, release, name):
    """Each table is computed, but withheld from publication because it would reveal a small count.

    - `weights` (censoring weights) and `route_performance` (performance by validation method) would
      reveal that only 3 patients change treatment.
    - `imputation_trace` would reveal a small count of imputed values.
    """
    assert len(results.tables[name])
    assert not (release / "tables" / f"{name}.csv").exists()


def test_event_percentage_does_not_reveal_small_censored_count(patients, tmp_path):
    """Under 10 patients are censored, and the percentage with an event would reveal how many."""
    patients = patients[(patients.event == 1) | (patients.patid < 8)]
    develop_model(patients, "age", validation={"years": [1]}).release(tmp_path)
    outcomes = read_released_table(tmp_path, "characteristics").query("variable == 'Outcome'")
    assert outcomes.patients.iloc[0] == "<10"
    assert outcomes.percent.isna().all()


def test_typical_values_are_no_more_precise_than_their_standard_errors(patients, results):
    """The model stores means by age band, to replace missing predictors at prediction.

    They are rounded, since an exact mean could reveal the number of patients.
    """
    means = compute_typical_values(patients, ["age"], results.study).values["age"]
    # The bands 40-50, 50-60, 60-70 and 70-80, in which age is uniform.
    assert means[2:6] == pytest.approx([45, 55, 65, 75], abs=0.6)
    assert means == tuple(np.round(means, 1))


def test_risk_tables_are_withheld_for_small_covariate_pattern(patients, tmp_path):
    """Only 5 patients have both binary predictors, and so share one distinct predicted risk.

    A table by risk group would reveal their counts, so it is not published. The coefficients are.
    """
    index = patients.patid
    flags = patients.assign(first=1 * (index < 105), second=1 * index.between(100, 220))
    develop_model(flags, "first + second").release(tmp_path)
    assert read_released_table(tmp_path, "coefficients").estimate.notna().all()
    assert not (tmp_path / "tables" / "calibration_groups.csv").exists()
