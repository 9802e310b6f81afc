"""Disclosure control rounds, merges or blanks exact results for release (publication)."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_cohorts import develop_model, read_released_table, simulate_cohort

from chariot.analyses import schemas
from chariot.disclosure.complementary import select_suppressed
from chariot.disclosure.risk_cuts import separate_risk_cuts
from chariot.files import PACKAGE_DIRECTORY, RESOURCE_DIRECTORY
from chariot.metrics.calibration import GroupedCalibration
from chariot.metrics.evaluator import EvaluationData, EvaluationOptions, tabulate_metrics
from chariot.metrics.net_benefit import NetBenefitEstimator
from chariot.stats.outcomes import SurvivalOutcomes
from chariot.stats.risk_predictions import RiskPredictions
from chariot.tables import add_key_columns

SUBGROUPS = [{"by": "region"}, {"by": "hiv"}, {"by": "weight", "cuts": [80]}]
VALIDATION = {"years": [3, 5], "subgroups": SUBGROUPS}


@pytest.fixture(scope="module")
def patients():
    """Return 1,200 patients with no censoring before 5 years, so that risks reveal exact counts.

    Only 4 patients have hiv, 4 live in the region "isle", and 3 lack sbp. A fifth lack weight.
    """
    patients = simulate_cohort(1200)
    rng = np.random.default_rng(2)
    regions = np.repeat(["east", "west", "north", "south", "isle"], [500, 400, 200, 96, 4])
    return patients.assign(
        region=rng.permutation(regions),
        hiv=rng.permutation(np.arange(1200) < 4),
        weight=np.where(np.arange(1200) % 5, rng.normal(80, 10, 1200), np.nan),
        sbp=np.where(np.arange(1200) % 400, rng.normal(135, 15, 1200).round(), np.nan),
    )


@pytest.fixture(scope="module")
def results(patients):
    return develop_model(patients, "age + stage + sbp", validation=VALIDATION)


@pytest.fixture(scope="module")
def release_directory(results, tmp_path_factory):
    """Export `results` for publication, with disclosure control, and return the directory."""
    return results.release(tmp_path_factory.mktemp("release")).parent


@pytest.mark.parametrize("design", ["random", "bootstrap"])
def test_disclosure_threshold_does_not_change_exact_results(patients, design):
    """The minimum publishable count, 1 or 50, affects neither the model nor the internal tables."""
    lenient, strict = (
        develop_model(
            patients[:400],
            "rcs(age, 4) + stage + carrier + sbp",
            validation=VALIDATION,
            split={"design": design},
            disclosure={"threshold": threshold, "rounding": threshold},
        )
        for threshold in (1, 50)
    )
    assert lenient.model.model_dump() == strict.model.model_dump()
    assert lenient.tables.keys() == strict.tables.keys()
    for name, table in lenient.tables.items():
        pd.testing.assert_frame_equal(table, strict.tables[name], check_exact=True)


def test_only_release_code_reads_the_disclosure_settings():
    """In the source, only code that publishes results may mention the `disclosure` settings."""
    paths = [*PACKAGE_DIRECTORY.rglob("*.py"), *(RESOURCE_DIRECTORY / "workflow").rglob("*.smk")]
    pattern = re.compile(r"""[.'"]disclosure\b""")
    readers = [path for path in paths if pattern.search(path.read_text())]
    assert readers
    for path in readers:
        assert {"disclosure", "report", "report.py", "releases.py"} & set(path.parts)


def test_missing_subgroup_values_form_separate_subgroup(patients, results):
    """Patients without a weight form the subgroup "missing".

    Nobody is censored before 5 years (1,826 days), so its observed risk is a simple proportion.
    """
    rows = results.tables["subgroup_performance"].query(
        "subgroup == 'weight' and measure == 'observed' and years == 5"
    )
    assert rows.patients.sum() == len(patients)
    missing = patients[patients.weight.isna()]
    expected = ((missing.event == 1) & (missing.time <= 1826)).mean()
    assert rows.set_index("level").estimate["missing"] == pytest.approx(expected)


def test_rates_and_percentages_come_from_exact_counts(results, release_directory):
    """Published counts are rounded, but rates (per 1,000) and percentages use exact ones."""
    exact = results.tables["incidence"]
    released = read_released_table(release_directory, "incidence")
    merged = released.dropna(subset="rate").merge(
        exact, on=["by", "level"], suffixes=("_rounded", "")
    )
    assert len(merged) > 5
    assert merged.rate.to_numpy() == pytest.approx(
        1000 * merged.events / merged.person_years, rel=1e-3
    )
    percent = read_released_table(release_directory, "characteristics").set_index("level").percent
    # 200 of the 1,200 patients live in the north.
    assert percent["north"] == pytest.approx(100 * 200 / 1200, abs=0.01)


@pytest.mark.parametrize("name", ["performance", "subgroup_performance", "decision_curve"])
def test_released_estimate_equals_rounded_exact_estimate(results, release_directory, name):
    """Each published estimate equals the internal one to within rounding."""
    exact = results.tables[name]
    # In a published table, `measure` is a display label and `key` is the measure's identifier.
    released = read_released_table(release_directory, name).drop(columns="measure", errors="ignore")
    released = released.rename(columns={"key": "measure"})
    value_column = "estimate" if "estimate" in exact else "net_benefit"
    keys = exact.columns.intersection(["subgroup", "level", "years", "measure", "threshold"])
    merged = released.dropna(subset=value_column).merge(exact, on=keys.tolist(), how="left")
    assert len(merged) > 10
    assert merged[f"{value_column}_x"].to_numpy() == pytest.approx(
        merged[f"{value_column}_y"], rel=1e-3
    )


def test_merged_calibration_groups_are_weighted_means_of_the_exact_ones(results, release_directory):
    """Risk groups with under 10 events are merged with their neighbours for publication."""
    exact = results.tables["calibration_groups"].query("years == 5")
    released = read_released_table(release_directory, "calibration_groups").query("years == 5")
    assert exact.events.min() < 10 <= released.events.min()
    assert len(released) < len(exact)
    first_group_rows = exact[exact.patients.cumsum() <= released.patients.iloc[0]]
    expected = np.average(
        first_group_rows[["predicted", "observed"]], axis=0, weights=first_group_rows.patients
    )
    assert released[["predicted", "observed"]].to_numpy()[0] == pytest.approx(expected, rel=1e-3)


def test_released_decision_curve_thresholds_differ_by_min_cell_count(results, release_directory):
    """Adjacent published thresholds have at least 10 events and 10 non-events between them."""
    released = read_released_table(release_directory, "decision_curve").query("years == 5")
    exact = results.tables["decision_curve"].query("years == 5")
    rows = exact[exact.threshold.isin(released.threshold)]
    assert 3 < len(rows) < len(exact)
    # Each row counts the patients above its threshold, so the counts fall from row to row.
    events_between = -np.diff(rows.events)
    non_events_between = -np.diff(rows.patients - rows.events)
    assert min(events_between.min(), non_events_between.min()) >= 10


@pytest.mark.parametrize(("variable", "level"), [("hiv", "no"), ("region", "south")])
def test_complement_of_small_level_is_suppressed_in_every_table(release_directory, variable, level):
    """Only 4 patients have hiv, and 4 live in the region "isle".

    `level`, the next smallest, is suppressed too, or subtraction from the total would reveal the
    small count. A larger region, the north, is not suppressed.
    """
    paths = list((release_directory / "tables").glob("*.csv"))
    for table in map(pd.read_csv, paths):
        if "level" not in table:
            continue
        # A table names the variable in one of these two columns.
        for name_column in table.columns.intersection(["variable", "subgroup"]):
            rows = table[(table[name_column] == variable) & (table.level == level)]
            value_columns = ["patients", "percent", "estimate", "observed", "standard_error"]
            assert rows[rows.columns.intersection(value_columns)].isna().all(axis=None)
    subgroups = read_released_table(release_directory, "subgroup_performance")
    north = subgroups.query("level == 'north' and key == 'observed' and years == 5")
    assert north.estimate.notna().tolist() == [True]


def test_a_small_number_of_missing_values_cannot_be_derived(release_directory):
    """Three patients lack sbp, which is under the disclosure threshold of 10.

    The two rows are for recorded and missing values. The recorded count, the percentages and the
    mean are suppressed, because each could reveal the missing count. The median is kept.
    """
    rows = read_released_table(release_directory, "characteristics").query("variable == 'sbp'")
    assert rows.patients.fillna("").tolist() == ["", "<10"]
    assert rows[["percent", "mean"]].isna().all(axis=None)
    assert rows.centile_50.notna().tolist() == [True, False]
    assert not (release_directory / "tables/imputed_values.csv").exists()


def test_events_in_sparse_age_bands_cannot_be_derived(results, release_directory):
    """Age bands with under 10 events are suppressed, plus enough others to total 10 events."""
    exact = results.tables["incidence"].query("by == 'Age'")
    released_levels = (
        read_released_table(release_directory, "incidence").dropna(subset="rate").level
    )
    suppressed_rows = exact[~exact.level.isin(released_levels)]
    assert suppressed_rows.events.min() < 10 <= suppressed_rows.events.sum()


@given(st.lists(st.integers(0, 40), min_size=2, max_size=7), st.integers(3, 12))
def test_suppressed_small_counts_cannot_be_derived_from_total(counts, threshold):
    """Counts under `threshold` are suppressed, along with enough larger counts to protect them.

    Given the sum of the suppressed counts, a small count must have more than one feasible value.
    """
    counts = np.array(counts)
    mask = select_suppressed(counts, threshold, is_suppressed=np.zeros(len(counts), dtype=bool))
    is_small = counts < threshold
    assert mask[is_small].all()
    assert mask.any() == is_small.any()
    if is_small.any() and not mask.all():
        number_large = np.sum(mask & ~is_small)
        number_other_small = is_small.sum() - 1
        # Setting one small count aside, these bound the sum of the other suppressed counts.
        min_remainder = number_large * threshold
        max_remainder = np.inf if number_large else number_other_small * (threshold - 1)
        feasible_values = [
            value
            for value in range(threshold)
            if min_remainder <= counts[mask].sum() - value <= max_remainder
        ]
        assert len(feasible_values) > 1


def release_subgroups(patients, formula, subgroups, directory, **sections):
    """Develop a model, validate it in `subgroups`, and export it with disclosure control.

    Return the levels whose observed risk is published, and those whose patient count is published.
    """
    validation = {"years": [5], "subgroups": subgroups}
    develop_model(patients, formula, validation=validation, **sections).release(directory)
    risks = read_released_table(directory, "subgroup_performance").query("key == 'observed'")
    sizes = read_released_table(directory, "characteristics")
    return set(risks.dropna(subset="estimate").level), set(sizes.dropna(subset="percent").level)


def test_subgroup_with_same_patients_as_suppressed_level_is_suppressed(tmp_path):
    """Stage I has no events, so its risk is suppressed, as is stage II's to prevent subtraction.

    A second variable, `spread`, is defined from stage in two ways. If one of its levels combines
    stages I and II, it reveals only their total, so is published. If one of its levels is exactly
    stage II, it would reveal stage II's risk, so both of its levels are suppressed.
    """
    patients = simulate_cohort(1200)
    patients["spread"] = np.where(patients.stage == "III", "distant", "local")
    patients.loc[patients.index[patients.stage == "II"][:150], "stage"] = "I"
    patients.loc[patients.stage == "I", "event"] = 0
    subgroups = [{"by": "stage"}, {"by": "spread"}]
    levels_with_risk, _ = release_subgroups(patients, "age", subgroups, tmp_path)
    assert levels_with_risk == {"III", "distant", "local"}  # "local" is stages I and II
    patients["spread"] = np.where(patients.stage == "II", "distant", "local")
    levels_with_risk, _ = release_subgroups(patients, "age", subgroups, tmp_path)
    assert levels_with_risk == {"III"}


@pytest.mark.parametrize("merged_level", ["south", "east"])
def test_merged_subgroup_does_not_disclose_rare_level(patients, merged_level, tmp_path):
    """The subgroup "coast" joins the 4-patient region "isle" with `merged_level`.

    Publishing both the risk in "coast" and the size of `merged_level` would reveal the size of
    "isle" by subtraction.
    """
    subgroups = [{"by": "region", "join": {"coast": ["isle", merged_level]}}]
    levels_with_risk, levels_with_size = release_subgroups(patients, "age", subgroups, tmp_path)
    assert not ("coast" in levels_with_risk and merged_level in levels_with_size)
    assert "west" in levels_with_risk & levels_with_size
    assert "isle" not in (tmp_path / "provenance.json").read_text()


def test_categorical_only_model_releases_no_level_sizes(patients, tmp_path):
    """With stage as the only predictor, tables by predicted risk are also tables by stage.

    Stage I has under 10 events. Those tables would reveal its counts if any other stage's were
    known, so no stage's size or observed risk is published.
    """
    levels_with_risk, levels_with_size = release_subgroups(
        patients, "stage", [{"by": "stage"}], tmp_path
    )
    assert levels_with_risk == set()
    assert levels_with_size.isdisjoint(["I", "II", "III"])


def test_thresholds_equal_group_boundaries_or_differ_by_min_cell_count(results, release_directory):
    """The decision curve and the calibration groups both count the patients above a given risk.

    Any two published counts must be equal or differ by at least 10, so subtraction is safe.
    """
    groups = read_released_table(release_directory, "calibration_groups").query("years == 5")
    curve = read_released_table(release_directory, "decision_curve").query("years == 5")
    # The risk groups are tenths of the 1,200 patients, so rounding to 10 leaves their sizes exact.
    counts_above_boundaries = 1200 - groups.patients.cumsum().to_numpy()
    assert len(curve) > 5
    exact = results.tables["decision_curve"].query("years == 5")
    counts_above_thresholds = exact.patients[exact.threshold.isin(curve.threshold)].to_numpy()
    differences = abs(counts_above_thresholds[:, None] - counts_above_boundaries)
    assert ((differences == 0) | (differences >= 10)).all()


def test_released_hazard_ratios_do_not_disclose_level_event_counts(release_directory):
    """Every hazard ratio is published with the same total event count, not its level's own."""
    ratios = read_released_table(release_directory, "hazard_ratios")
    assert ratios.events.nunique() == 1
    # Suppressed values must not appear as the word "nan" in the report.
    html = (release_directory / "report.html").read_text()
    html_without_images = re.sub(r"data:[^\"]+", "", html)
    assert "nan" not in re.findall(r"\w+", html_without_images)


def test_decision_threshold_is_preserved_and_adjacent_groups_are_merged():
    """Two decision curve thresholds each lie about 3 patients from a boundary of risk quartiles.

    Subtracting the calibration table from the curve would reveal so small a count. Therefore:

    - The point at `risk[253]`, next to the boundary at patient 250, is dropped.
    - The point at `risk[503]` is the clinical `decision_threshold`, so is kept. The boundary at
      patient 500 is removed instead, by merging the two middle quartiles.
    """
    rng = np.random.default_rng(0)
    risk = np.linspace(0.2, 0.8, 1000)
    event = rng.random(1000) < 0.5
    sample = EvaluationData.from_single_model(
        SurvivalOutcomes.from_events(np.where(event, 50, 200), event),
        RiskPredictions.from_risk(risk),
    )
    estimators = {
        schemas.CALIBRATION_GROUPS: GroupedCalibration(4),
        schemas.DECISION_CURVE: NetBenefitEstimator(
            [risk[253], risk[503]], decision_threshold=risk[503]
        ),
    }
    horizons = {1: 100}  # one horizon, labelled 1 year, at time 100
    exact = add_key_columns(
        tabulate_metrics([sample], horizons, estimators, EvaluationOptions()), group="Everyone"
    )
    groups, curve = separate_risk_cuts(exact, threshold=10).values()
    assert groups.patients.tolist() == [250, 500, 250]
    assert groups.observed[1] == pytest.approx(event[250:750].mean())
    assert curve.threshold.tolist() == [risk[503]]
