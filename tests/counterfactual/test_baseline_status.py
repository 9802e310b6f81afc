"""Baseline drug use, given by a patient column or by day-0 rows in the treatment changes table."""

import re

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from counterfactual.cohorts import (
    add_day_zero_rows,
    build_drug_config,
    compute_true_risk,
    develop_model,
    simulate_cohort,
)
from hypothesis import given
from hypothesis import strategies as st

import chariot
from chariot.cohort.exposures import compute_visit_status
from chariot.cohort.patients import Cohort
from chariot.study.exposures import create_drug_exposure
from chariot.targets.uncertainty.trend import FollowUpEpisodes

PATIENTS, CHANGES = simulate_cohort(1500, 0.5)
CHANGES_WITH_DAY_ZERO = add_day_zero_rows(PATIENTS, CHANGES)
MODEL_CONFIG = build_drug_config(0.5)
PEOPLE = pd.DataFrame({"x": 0.0, "drug": [0, 1]})
# Moving between low and high has the hazard ratio 0.5, like moving between off and on above.
DOSE_CONFIG = {
    "effects": {
        "raised": {"ratio": 0.5, "scale": "hazard"},
        "started": {"ratio": 0.7, "scale": "hazard"},
    },
    "exposures": {"drug": {"levels": ["none", "low", "high"], "effects": ["started", "raised"]}},
}
DOSE_BY_STATUS = {0: "low", 1: "high", "off": "low", "on": "high"}
UNREADABLE_BASELINE_ERROR = "column drug .*yes or no"
AMBIGUOUS_BASELINE_ERROR = "column drug .*baseline.*any time"


def compute_hazard(patients, formula, changes, model=MODEL_CONFIG, **sections):
    """Develop a model and return its baseline cumulative hazard, for comparing two fits.

    Treatment changes enter the fit as offsets, so any difference in how they are read alters it.
    """
    results = develop_model(patients, formula, changes, model, **sections)
    return results.model.equations["all"].fits[0].hazard


def test_baseline_column_without_day_zero_rows_recovers_true_risks():
    """The drug's hazard ratio is 0.5, and only the column `drug` says who uses it at baseline.

    Predictions should equal the true 5-year risks if treatment never changed.
    """
    patients, changes = simulate_cohort(20_000, hazard_ratio=0.5)
    model = develop_model(patients, "x + drug", changes, MODEL_CONFIG).model
    expected = compute_true_risk(PEOPLE, hazard_ratio=0.5).tolist()
    assert chariot.predict(model, PEOPLE, years=5).risk.tolist() == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.parametrize("is_predictor", [True, False])
@pytest.mark.parametrize(
    ("column", "values"),
    [("drug", (0, 1)), ("Drug", (False, True)), ("drug", ("No", "Yes")), ("drugs", (0.0, 1.0))],
)
def test_baseline_column_is_equivalent_to_day_zero_rows(column, values, is_predictor):
    """A baseline column named after the drug gives the same fit as day-0 rows in `changes`.

    `values` are the column's codes for non-users and users.
    """
    # Under the name `flag`, the column matches no drug, so only the day-0 rows give baseline use.
    patients = PATIENTS.drop(columns="drug").assign(flag=np.array(values)[PATIENTS.drug])
    expected = compute_hazard(patients, "x + flag" if is_predictor else "x", CHANGES_WITH_DAY_ZERO)
    patients = patients.rename(columns={"flag": column})
    formula = f"x + {column}" if is_predictor else "x"
    changes_with_some_day_zero_rows = CHANGES_WITH_DAY_ZERO.iloc[200:]
    for changes in (CHANGES, CHANGES_WITH_DAY_ZERO, changes_with_some_day_zero_rows):
        assert compute_hazard(patients, formula, changes) == expected


def test_a_multi_level_column_outside_the_formula_gives_the_baseline():
    """The column `drug` gives the baseline dose even though it is not a predictor.

    Off and on are recoded as low and high dose, with the same hazard ratio between them. The fit
    should therefore equal the fit to the original on/off data.
    """
    patients = PATIENTS.assign(drug=PATIENTS.drug.map(DOSE_BY_STATUS))
    changes = CHANGES.assign(status=CHANGES.status.map(DOSE_BY_STATUS))
    expected = compute_hazard(PATIENTS, "x", CHANGES_WITH_DAY_ZERO)
    assert compute_hazard(patients, "x", changes, DOSE_CONFIG) == pytest.approx(expected)


@pytest.mark.parametrize("formula", ["x", "x + drug"])
@pytest.mark.parametrize("baseline_status", [0, 1])
@pytest.mark.parametrize("is_multi_level", [False, True])
def test_a_contradiction_on_day_zero_is_rejected(formula, baseline_status, is_multi_level):
    """One patient's day-0 row gives the opposite drug status to their baseline column."""
    row = PATIENTS.loc[PATIENTS.drug == baseline_status, ["patid"]].head(1)
    opposite_status = "off" if baseline_status else "on"
    changes = pd.concat([CHANGES, row.assign(day=0, exposure="drug", status=opposite_status)])
    patients, model = PATIENTS, MODEL_CONFIG
    if is_multi_level:
        patients = PATIENTS.assign(drug=PATIENTS.drug.map(DOSE_BY_STATUS))
        model = DOSE_CONFIG
        changes = changes.assign(status=changes.status.map(DOSE_BY_STATUS))
    with pytest.raises(chariot.InputError, match=r"day 0 contradicts .*column drug"):
        develop_model(patients, formula, changes, model)


def test_day_zero_rows_override_plural_named_column():
    """Day-0 rows for `drug` take precedence over a baseline column with the plural name `drugs`.

    Here that column omits some baseline users, yet the fit is the same as with a correct column.
    """
    patients = PATIENTS.drop(columns="drug").assign(drugs=PATIENTS.drug * (PATIENTS.x > 0))
    assert compute_hazard(patients, "x", CHANGES_WITH_DAY_ZERO) == compute_hazard(
        PATIENTS, "x", CHANGES_WITH_DAY_ZERO
    )


def test_change_at_fractional_first_day_is_not_baseline():
    """A treatment change on day 0.3 counts as one on day 1, not as the status at baseline."""
    is_early = CHANGES.patid < 20
    day_one_changes, fractional_changes = (
        CHANGES.assign(day=CHANGES.day.mask(is_early, day)) for day in (1, 0.3)
    )
    assert compute_hazard(PATIENTS, "x", fractional_changes) == compute_hazard(
        PATIENTS, "x", day_one_changes
    )


@pytest.mark.parametrize("column", ["drug", "Drug", "drugs"])
@pytest.mark.parametrize(
    ("codes", "labels"),
    [((1, 2), ("No", "Yes")), ((1, 0), ("No", "Yes")), ((0, 1), ("Non-user", "Current user"))],
)
def test_a_baseline_column_is_read_by_its_labels(tmp_path, column, codes, labels):
    """In a Stata file, the value labels say who uses the drug, whatever the numeric codes."""
    patients = PATIENTS.drop(columns="drug").astype({"event": int})
    pyreadstat.write_dta(
        patients.assign(**{column: np.array(codes)[PATIENTS.drug]}),
        path := tmp_path / "patients.dta",
        variable_value_labels={column: dict(zip(codes, labels, strict=True))},
    )
    assert compute_hazard(path, "x", CHANGES) == compute_hazard(
        patients, "x", CHANGES_WITH_DAY_ZERO
    )


def test_a_multi_level_baseline_column_is_read_by_its_labels(tmp_path):
    """In a Stata file, the value labels Low and High give the baseline dose.

    In `DOSE_CONFIG`, high versus low dose has the same hazard ratio as on versus off. The fit
    should therefore equal the fit to the original on/off data.
    """
    path = tmp_path / "patients.dta"
    labels = {"drug": {0: "Low", 1: "High"}}
    pyreadstat.write_dta(PATIENTS.astype({"event": int}), path, variable_value_labels=labels)
    changes = CHANGES.assign(status=CHANGES.status.map(DOSE_BY_STATUS))
    expected = compute_hazard(PATIENTS, "x", CHANGES_WITH_DAY_ZERO)
    assert compute_hazard(path, "x", changes, DOSE_CONFIG) == pytest.approx(expected)


def test_unconfirmed_baseline_labels_need_day_zero_rows(tmp_path):
    """The Stata labels "Treated" (0) and "Untreated" (1) are not recognised as yes and no.

    The codes alone would reverse the meaning, so day-0 rows must say who uses the drug.
    """
    path = tmp_path / "patients.dta"
    labels = {"drug": {0: "Treated", 1: "Untreated"}}
    patients = PATIENTS.assign(drug=1 - PATIENTS.drug).astype({"event": int})
    pyreadstat.write_dta(patients, path, variable_value_labels=labels)
    with pytest.raises(chariot.InputError, match=UNREADABLE_BASELINE_ERROR):
        compute_hazard(path, "x", CHANGES)
    assert compute_hazard(path, "x", CHANGES_WITH_DAY_ZERO) == compute_hazard(
        PATIENTS, "x", CHANGES_WITH_DAY_ZERO
    )


@pytest.mark.parametrize("values", [(1, 2), (2, 1), ("Untreated", "Treated")])
def test_unreadable_baseline_values_are_rejected(values):
    """The column `drug` must be coded as yes and no, or as 1 and 0. Other codings are ambiguous."""
    with pytest.raises(chariot.InputError, match=UNREADABLE_BASELINE_ERROR):
        compute_hazard(PATIENTS.assign(drug=np.array(values)[PATIENTS.drug]), "x", CHANGES)


@pytest.mark.parametrize("formula", ["x", "x + drug"])
@pytest.mark.parametrize("user_proportion", [0, 0.5])
@pytest.mark.parametrize("miscoded_count", [0, 2])
def test_ever_treated_column_is_rejected_until_renamed(formula, user_proportion, miscoded_count):
    """An "ever treated" column would cause immortal time bias if it were read as baseline use.

    Here the column `drug` marks baseline users and later starters, so it is rejected. That holds
    even if `miscoded_count` starters are left unmarked. Once it is renamed to `ever`, the column is
    ignored, and day-0 rows give baseline use.
    """
    patients, changes = simulate_cohort(1500, hazard_ratio=0.5, user_proportion=user_proportion)
    starter_ids = changes.patid[changes.status == "on"].iloc[miscoded_count:]
    flagged = patients.assign(drug=(patients.drug == 1) | patients.patid.isin(starter_ids))
    with pytest.raises(chariot.InputError, match=r"column drug .*any time.*day 0, status.*rename"):
        compute_hazard(flagged, formula, changes)
    renamed = flagged.rename(columns={"drug": "ever"})
    with_day_zero = add_day_zero_rows(patients, changes)
    assert compute_hazard(renamed, "x", with_day_zero) == compute_hazard(patients, "x", changes)


def test_starts_after_follow_up_do_not_confirm_baseline_column():
    """The column `drug` marks everyone ever treated, so it is rejected as a baseline column.

    It would be accepted if unmarked patients started the drug during follow-up, as that rules out
    "ever treated". Here they start on day 5,501, after all follow-up, so it is still rejected.
    """
    flagged = PATIENTS.assign(drug=(PATIENTS.drug == 1) | PATIENTS.patid.isin(CHANGES.patid))
    late_starts = flagged.loc[~flagged.drug, ["patid"]].assign(
        day=5501, exposure="drug", status="on"
    )
    with pytest.raises(chariot.InputError, match=AMBIGUOUS_BASELINE_ERROR):
        compute_hazard(flagged, "x", pd.concat([CHANGES, late_starts]))


@pytest.mark.parametrize("formula", ["x", "x + drug"])
def test_refills_require_day_zero_rows_unless_non_users_start(formula):
    """Each baseline user has a refill, recorded as "on" on day 30, which looks like a new start.

    - If some non-users also start the drug, the column `drug` must mean use at baseline. The
      refills then do not affect the fit.
    - If no non-user starts, the column could mean "ever treated". It is then rejected unless day-0
      rows identify the baseline users.
    """
    changes = CHANGES[CHANGES.day > 30]
    refills = PATIENTS.loc[PATIENTS.drug == 1, ["patid"]].assign(
        day=30, exposure="drug", status="on"
    )
    expected = compute_hazard(PATIENTS, formula, changes)
    assert compute_hazard(PATIENTS, formula, pd.concat([changes, refills])) == expected

    stops = changes[changes.status == "off"]
    with pytest.raises(chariot.InputError, match=AMBIGUOUS_BASELINE_ERROR):
        compute_hazard(PATIENTS, formula, pd.concat([stops, refills]))
    with_day_zero = add_day_zero_rows(PATIENTS, pd.concat([stops, refills]))
    assert compute_hazard(PATIENTS, formula, with_day_zero) == compute_hazard(
        PATIENTS, formula, stops
    )


def test_plural_named_column_overridden_by_day_zero_rows_is_logged(caplog):
    """The column `drugs` marks as users some patients who have no day-0 row for `drug`.

    The rows take precedence, and the disagreement is logged.
    """
    compute_hazard(
        PATIENTS.drop(columns="drug").assign(drugs=PATIENTS.x > 0), "x", CHANGES_WITH_DAY_ZERO
    )
    assert re.search("column drugs .*no day-0 row", caplog.text)


def test_stops_without_any_baseline_are_reported(caplog):
    """With no baseline column or day-0 rows, some patients stop a drug that they never started."""
    compute_hazard(PATIENTS.drop(columns="drug"), "x", CHANGES)
    assert re.search("first record of drug .*`off`", caplog.text)


def test_missing_baseline_status_is_imputed_from_later_records():
    """Baseline use is missing for 40% of patients, but later starts and stops are informative.

    With imputation, predictions should equal the true 5-year risks (drug hazard ratio 0.5).
    """
    patients, changes = simulate_cohort(12_000, hazard_ratio=0.5)
    patients["drug"] = patients.drug.mask(patients.patid % 5 < 2)
    imputation = {"chains": 3, "iterations": 2}
    model = develop_model(patients, "x + drug", changes, MODEL_CONFIG, imputation=imputation).model
    expected = compute_true_risk(PEOPLE, hazard_ratio=0.5).tolist()
    assert chariot.predict(model, PEOPLE, years=5).risk.tolist() == pytest.approx(
        expected, rel=0.06
    )


@given(st.booleans(), st.dictionaries(st.integers(1, 12), st.booleans()), st.integers(0, 5))
def test_offsets_are_relative_to_baseline_column(baseline_status, records, from_day):
    """One patient is followed for 10 days. `records` maps a day to whether they are on the drug.

    The Cox model's offset is the drug's log hazard ratio times the change in status (0 or 1) since
    `from_day`. The log hazard ratio is 1 here, so the offset equals that change.
    """

    def get_status(day):
        """Return the latest recorded status up to `day`, or else the baseline status."""
        statuses = [is_on for record_day, is_on in sorted(records.items()) if record_day <= day]
        return int(statuses[-1] if statuses else baseline_status)

    rows = [(0, day, "drug", "on" if is_on else "off") for day, is_on in sorted(records.items())]
    cohort = Cohort(
        pd.DataFrame({"time": [10], "event": 1, "drug": baseline_status}),
        # The record on day 99, after follow-up, keeps the table of changes from being empty.
        pd.DataFrame([*rows, (0, 99, "drug", "on")], columns=["row", "day", "exposure", "status"]),
    )
    log_hazard_ratios = {"drug": 1}
    follow_up = cohort.build_treatment_follow_up(log_hazard_ratios, from_day).follow_up
    daily_offsets = np.repeat(follow_up.offset, follow_up.stop - follow_up.start)
    assert daily_offsets.tolist() == [
        get_status(day) - get_status(from_day) for day in range(from_day, 10)
    ]


@pytest.mark.parametrize(
    "values", [[0, 1], pd.Categorical(["No", "Yes"])], ids=["flag", "category"]
)
def test_status_at_visit_reflects_exposure_changes(values):
    """A non-user and a user at baseline are later recorded as on (1) and off (0) the drug.

    Their values at the visit are therefore swapped, in the same coding as at baseline.
    """
    baseline = pd.Series(values)
    updated = compute_visit_status(
        create_drug_exposure("drug"),
        baseline,
        visit_values=baseline,  # overridden by `recorded_status`
        recorded_status=np.array([1, 0]),
    )
    assert updated.tolist() == baseline.tolist()[::-1]


def test_treatment_episodes_start_from_baseline_status():
    """Patients 0 and 1 use the drug from baseline. On day 30, patient 0 stops and 2 starts."""
    changes = pd.DataFrame({"row": [0, 2], "day": 30, "exposure": "drug", "status": ["off", "on"]})
    patients = pd.DataFrame({"time": 100, "event": 0, "drug": [1, 1, 0]})
    episodes = FollowUpEpisodes.from_drug_exposure("drug", Cohort(patients, changes))
    assert (episodes.start.tolist(), episodes.stop.tolist()) == ([0, 0, 30], [30, 100, 100])


def test_workflow_uses_baseline_column_and_check_rejects_contradiction(
    create_study_directory, tmp_path
):
    """The full Snakemake workflow reads baseline drug use from the column `drug`.

    Its published model matches one fitted with day-0 rows. The `check` command fails if day-0 rows
    contradict the column.
    """
    paths = {name: str(tmp_path / f"{name}.csv") for name in ("patients", "changes")}
    PATIENTS.to_csv(paths["patients"], index=False)
    CHANGES.to_csv(paths["changes"], index=False)
    directory = create_study_directory(
        data=paths,
        predictors=[{"name": "x", "type": "number"}, {"name": "drug", "type": "flag"}],
        model=MODEL_CONFIG | {"formula": "x + drug"},
        validation={"years": [5]},
        bootstrap={"samples": 0},
    )
    directory.run()
    models = [
        directory.release / "model.json",
        develop_model(PATIENTS, "x + drug", CHANGES_WITH_DAY_ZERO, MODEL_CONFIG).model,
    ]
    released, expected = (chariot.predict(model, PEOPLE, years=5).risk.tolist() for model in models)
    assert released == pytest.approx(expected)

    CHANGES_WITH_DAY_ZERO.assign(status="off").to_csv(paths["changes"], index=False)
    process = directory.try_run(subcommand="check")
    assert process.returncode != 0
    assert re.search("contradicts .*column drug", process.stdout + process.stderr)


@pytest.mark.parametrize(
    ("masked_status", "expects_warning"),
    [pytest.param(1, True, id="users"), pytest.param(0, False, id="non-users")],
)
def test_a_stop_with_a_missing_baseline_status_is_reported(caplog, masked_status, expects_warning):
    """A warning is logged if a patient stops the drug but their baseline use (`drug`) is missing.

    Only baseline users ever stop. So masking their values gives the warning, and masking the
    non-users' values does not.
    """
    patients = PATIENTS.assign(drug=PATIENTS.drug.mask(PATIENTS.drug == masked_status))
    compute_hazard(patients, "x", CHANGES)
    assert ("Column drug is missing" in caplog.text) == expects_warning
