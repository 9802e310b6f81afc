"""A release does not reveal, with another table or with the main release, a small hidden count."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import read_released_table

import chariot
from chariot.analyses import schemas
from chariot.cohort.split import compute_cut_off, hash_patient_ids
from chariot.disclosure.horizons import protect_risk_group_horizons
from chariot.disclosure.risk_cuts import separate_subgroup_cuts
from chariot.targets.learners.estimators import LEARNERS

FIVE_YEARS, END_OF_STUDY = 1826, 4000
ONLY_COX_MODEL = {"years": 5, "grids": dict.fromkeys(LEARNERS)}  # None disables a learner


def simulate_uncensored_cohort(row_count=1500, seed=0):
    """Return patients who are all followed to `END_OF_STUDY`, and the mask of the 30% held out."""
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame({"patid": np.arange(row_count), "age": rng.uniform(40, 80, row_count)})
    days = np.ceil(rng.exponential(5000 / np.exp(0.04 * (patients.age - 60))))
    patients = patients.assign(time=days.clip(max=END_OF_STUDY), event=1 * (days < END_OF_STUDY))
    hashes = hash_patient_ids(patients.patid, seed=1)
    return patients, hashes > compute_cut_off(hashes, proportion=0.7)


@pytest.mark.parametrize(("validation_event_count", "has_rate"), [(7, False), (12, True)])
def test_rate_is_withheld_if_validation_has_few_events(validation_event_count, has_rate, tmp_path):
    """The rate gives the total events, and the required sample size gives those in development."""
    patients, is_validation = simulate_uncensored_cohort()
    patients["event"] = 0
    patients.loc[patients.index[~is_validation][:20], "event"] = 1
    patients.loc[patients.index[is_validation][:validation_event_count], "event"] = 1
    chariot.develop(patients, "age", bootstrap={"samples": 0}).release(tmp_path)
    assert read_released_table(tmp_path, "incidence").rate.notna().any() == has_rate


def test_companion_hides_a_level_that_is_rare_in_the_validation_set(tmp_path):
    """Only 5 of 40 carriers are held out, so their development count would reveal the 5."""
    patients, is_validation = simulate_uncensored_cohort()
    carriers = [*patients.index[is_validation][:5], *patients.index[~is_validation][:35]]
    patients["carrier"] = 1 * patients.index.isin(carriers)
    patients["treated"] = patients.index % 2
    models = [
        {"name": "A", "label": "A", "adds": "age"},
        {"name": "B", "label": "B", "adds": "treated"},
    ]
    settings = {"years": 5, "excludes": [], "models": models}
    results = chariot.run_target(
        "uncertainty", patients, "age + carrier + treated", uncertainty=settings
    )
    results.release(tmp_path)
    percentages = read_released_table(tmp_path, "characteristics").set_index("variable").percent
    assert percentages["carrier"].isna().all()
    assert percentages["treated"].notna().all()


@pytest.mark.parametrize(("main_years", "is_released"), [([5, 5.05], False), ([5, 10], True)])
def test_companion_hides_a_horizon_close_to_one_of_the_main_study(
    main_years, is_released, tmp_path
):
    """Few events occur in the 18 days after 5 years, and 5-year sensitivity would reveal them."""
    patients, _ = simulate_uncensored_cohort()
    assert 0 < patients.time.between(FIVE_YEARS + 1, FIVE_YEARS + 18).sum() < 10
    chariot.run_target(
        "learners", patients, "age", learners=ONLY_COX_MODEL, validation={"years": main_years}
    ).release(tmp_path)
    assert read_released_table(tmp_path, "classification").estimate.notna().any() == is_released


def test_risk_group_boundaries_are_far_from_the_classification_threshold(tmp_path):
    """Sensitivity and PPV give the number of positives, and each risk group's size is known."""
    patients, is_validation = simulate_uncensored_cohort(row_count=2000, seed=2)
    results = chariot.run_target("learners", patients, "age", learners=ONLY_COX_MODEL)
    results.release(tmp_path)
    measures = results.tables["classification"].set_index("measure").estimate
    held_out = patients[is_validation].sort_values("age", ascending=False)
    is_case = (held_out.time <= FIVE_YEARS).to_numpy()
    positive_count = round(measures["sensitivity"] * is_case.sum() / measures["ppv"])

    def count_smallest_slice(group_sizes):
        """Return the fewest cases or non-cases between the threshold and a risk group boundary."""
        boundaries = np.cumsum(group_sizes[::-1])[:-1]
        slices = [is_case[slice(*sorted((positive_count, end)))] for end in boundaries]
        return min(min(cases.sum(), (~cases).sum()) for cases in slices)

    assert count_smallest_slice(results.tables["deciles"].patients.to_numpy()) < 10
    # Each exact group has 60 patients, so rounding to 10 leaves the released sizes exact.
    assert count_smallest_slice(read_released_table(tmp_path, "deciles").patients.to_numpy()) >= 10


@pytest.mark.parametrize(("formula", "is_released"), [("age", False), ("age + marker", True)])
def test_subgroups_of_the_only_predictor_are_withheld(formula, is_released, tmp_path):
    """If age alone determines risk, age bands and risk groups differ by slices of few patients."""
    patients, _ = simulate_uncensored_cohort()
    patients["marker"] = np.random.default_rng(1).normal(size=len(patients))
    validation = {"subgroups": [{"by": "age", "cuts": [60]}]}
    develop_logistic(patients, formula, validation=validation).release(tmp_path)
    subgroups = read_released_table(tmp_path, "subgroup_performance")
    assert subgroups.estimate.notna().any() == is_released


def develop_logistic(patients, formula, **sections):
    """Develop a logistic model of the column `event`, without bootstrap samples."""
    return chariot.develop(
        patients.drop(columns="time"),
        formula,
        model={"family": "logistic"},
        bootstrap={"samples": 0},
        **sections,
    )


def test_level_with_few_competing_events_loses_its_size(tmp_path):
    """Its size, the model and the total would give the 4 competing events in carriers."""
    patients, _ = simulate_uncensored_cohort()
    patients["carrier"] = 1 * (patients.index < 200)
    survivors = patients[patients.event == 0]
    deaths = [*survivors.index[survivors.carrier == 1][:4], *survivors.index[-200:]]
    patients.loc[deaths, ["event", "time"]] = np.column_stack([[2] * 204, np.arange(1, 205) * 15])
    chariot.develop(patients, "age + carrier", bootstrap={"samples": 0}).release(tmp_path)
    table = read_released_table(tmp_path, "characteristics").set_index("variable")
    assert table.percent["carrier"].isna().all()


@pytest.mark.parametrize(("rare_count", "has_mean"), [(4, False), (40, True)])
def test_mean_of_few_values_is_withheld_if_one_is_rare(rare_count, has_mean, tmp_path):
    """For the values 0, 1 and 2, the mean and SD determine how many patients have a 2."""
    patients, _ = simulate_uncensored_cohort()
    patients["grade"] = np.where(patients.index < rare_count, 2, patients.index % 2)
    predictors = [{"name": name, "type": "number"} for name in ("age", "grade")]
    develop_logistic(patients, "age + grade", predictors=predictors).release(tmp_path)
    means = read_released_table(tmp_path, "characteristics").set_index("variable")["mean"]
    assert pd.notna(means["grade"]) == has_mean


def test_logistic_model_of_many_levels_is_rounded(tmp_path):
    """With 18 levels, exact odds and variances would give 17 levels' counts, and so the last's."""
    patients, _ = simulate_uncensored_cohort(row_count=3000)
    patients["site"] = pd.Categorical([f"site {index % 18}" for index in patients.index])
    patients.loc[(patients.site == "site 5") & (patients.index > 100), "event"] = 0
    develop_logistic(patients, "site").release(tmp_path)
    coefficients = chariot.load_model(tmp_path / "model.json").equations["all"].coefficients
    assert coefficients.tolist() == coefficients.round(2).tolist()


def build_risk_groups(counts, **labels):
    """Return a table of uncensored risk groups, from a list of (patients, events)."""
    table = pd.DataFrame(counts, columns=["patients", "events"])
    return table.assign(observed=table.events / table.patients, group="Everyone", **labels)


@pytest.mark.parametrize(("first_group", "is_released"), [((94, 18), False), ((60, 12), True)])
def test_subgroup_risk_groups_far_from_the_overall_ones_are_released(first_group, is_released):
    """The lowest overall group has 100 patients, so a subgroup's lowest 94 would isolate 6."""
    results = {
        schemas.PERFORMANCE: build_risk_groups([(400, 140)], years=5.0, measure="observed").rename(
            columns={"observed": "estimate"}
        ),
        schemas.CALIBRATION_GROUPS: build_risk_groups([(100, 20), (300, 120)], years=5.0),
        schemas.SUBGROUP_GROUPS: build_risk_groups(
            [first_group, (150, 50)], years=5.0, subgroup="Smoker", level="no"
        ),
    }
    protected = separate_subgroup_cuts(results, threshold=10)
    assert protected[schemas.SUBGROUP_GROUPS].empty != is_released


@pytest.mark.parametrize(("later_events", "expected_years"), [(24, [4]), (35, [3, 4])])
def test_close_horizons_of_a_companion_risk_group_are_dropped(later_events, expected_years):
    """A risk group has 20 events by 3 years, so 24 by 4 years would reveal 4 in between."""
    table = schemas.create_risk_group_schema("risk_groups")
    rows = pd.concat(
        [
            build_risk_groups([(100, 20), (100, 40)], years=3),
            build_risk_groups([(100, later_events), (100, 60)], years=4),
        ],
        ignore_index=True,
    )
    protected = protect_risk_group_horizons({table: rows}, threshold=10)
    assert protected[table].years.unique().tolist() == expected_years
