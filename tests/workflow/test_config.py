"""Tests of study settings, and of the tables released for publication after disclosure control."""

import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.disclosure.primary import suppress_and_round, suppress_and_round_counts
from chariot.errors import InputError
from chariot.files import PACKAGE_DIRECTORY, RESOURCE_DIRECTORY
from chariot.report.release import ReleasedTables, write_release_tables
from chariot.study.analysis import DisclosureConfig
from chariot.study.loading import load_study
from chariot.synthetic.tables import simulate_tables
from chariot.tables import TableSchema
from chariot.targets import get_report_spec
from chariot.targets.external.comparison import COMPARISON, PREVIOUS_RUN, read_previous_run
from chariot.workflow.checks import check_run
from chariot.workflow.runs import RunConfigs


@given(st.integers(0, 10**6), st.integers(1, 50), st.integers(1, 100))
def test_count_is_suppressed_or_rounded_to_nearby_multiple(count, threshold, rounding):
    """A count below `threshold` is suppressed; others become positive multiples of `rounding`."""
    (released_count,) = suppress_and_round_counts(
        pd.Series([count]), DisclosureConfig(threshold=threshold, rounding=rounding)
    )
    assert pd.isna(released_count) == (count < threshold)
    assert pd.isna(released_count) or (
        released_count % rounding == 0 and 0 < released_count < count + rounding
    )


def test_small_count_suppresses_estimates_and_undeclared_columns_are_dropped():
    """A count below 10 suppresses its row's estimates, and the undeclared `patid` is dropped."""
    # The arguments are the table's name, then its label, count and estimate columns.
    table = TableSchema("t", ("level",), ("n",), ("mean",))
    exact = pd.DataFrame({"level": [*"abc"], "n": [9, 14, 27], "mean": [1.0, 2, 3], "patid": 7})
    released = suppress_and_round(
        exact, table, DisclosureConfig(), lambda frame: frame.assign(proportion=frame.n / 50)
    )
    # By default, counts under 10 are suppressed and others are rounded to the nearest 10.
    # Proportions come from the exact counts: 14/50 and 27/50.
    assert released.astype(object).fillna("").to_numpy().tolist() == [
        ["a", "<10", "", ""],
        ["b", "10", 2, 0.28],
        ["c", "30", 3, 0.54],
    ]


def test_declared_table_without_result_raises_lookup_error(tmp_path):
    """The main report needs a table of characteristics, but is given no results ({})."""
    with pytest.raises(LookupError, match="required table characteristics"):
        write_release_tables(get_report_spec("main"), {}, load_study(), tmp_path)


def test_released_table_with_missing_column_raises_input_error(small_study, tmp_path):
    small_study.read_table("performance").drop(columns="lower").to_csv(tmp_path / "performance.csv")
    with pytest.raises(InputError, match=r"performance .*column lower"):
        ReleasedTables.from_directory(get_report_spec("main"), tmp_path)


@pytest.mark.parametrize(
    ("package", "forbidden_pattern"),
    [
        pytest.param("analyses", r"snakemake|pathlib|_parquet", id="no_io_in_analyses"),
        pytest.param("validation", r"snakemake|pathlib|_parquet", id="no_io_in_validation"),
        pytest.param("stats", r"(?i)['\"]smoking|statin\b", id="no_exposure_names_in_stats"),
    ],
)
def test_package_source_is_independent_of_file_io_or_exposure_names(package, forbidden_pattern):
    """Analysis code does no file handling, and generic statistics code names no treatment."""
    paths = list((PACKAGE_DIRECTORY / package).rglob("*.py"))
    assert paths
    assert not [path for path in paths if re.search(forbidden_pattern, path.read_text())]


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"scores": {"trainng": 0.5}}, "scores.trainng"), ({"score": {}}, "score")],
)
def test_unknown_key_in_any_section_raises_input_error(settings, key):
    with pytest.raises(InputError, match=f"{key}: unknown key"):
        RunConfigs(load_study(settings))


def test_every_default_run_has_valid_config():
    """A run is one named analysis, such as the main study or a sensitivity analysis."""
    runs = RunConfigs(load_study())
    for name in set(runs) - {"external"}:  # external.model has no default
        assert check_run(runs, name, with_data=False).errors == [], name


@pytest.mark.parametrize(
    ("example", "target"), [("trial", "competing_risks"), ("biobank", "learners")]
)
def test_example_config_passes_check_on_matching_tables(example, target, tmp_path, run_chariot):
    """Each example configuration passes `chariot check` for its analysis, `target`.

    The data are simulated from the population that has the example's name.
    """
    synthetic = {"population": example, "write": "tables", "people": 3000}
    patients = simulate_tables(load_study({"synthetic": synthetic}).synthetic).patients
    patients.to_csv(tmp_path / f"{example}.csv", index=False)
    config_file = RESOURCE_DIRECTORY / "config" / "examples" / f"{example}.yaml"
    process = run_chariot("check", target, "--configfile", config_file, "-d", tmp_path)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("target", "settings", "pattern"),
    [
        ("external", {}, r"external\.model: required"),
        ("scores", {"equations": [{"name": "qrisk3", "outcome": None}]}, "no equation.*qrisk3"),
        (
            "scores",
            {"equations": [{"name": "score2", "outcome": None, "refit": True}]},
            r"scores\.equations: score2.*refit",
        ),
        ("competing_risks", {"treatment": "age"}, r"competing_risks\.treatment: age.*flag"),
        ("competing_risks", {"candidates": "age + height"}, r"competing_risks\.candidates.*height"),
        ("learners", {"features": ["height"]}, r"learners\.features: height"),
    ],
)
def test_invalid_target_setting_is_reported(target, settings, pattern):
    """`target` names an optional analysis, and `settings` is its section of the configuration."""
    errors = check_run(RunConfigs(load_study({target: settings})), target, with_data=False).errors
    assert re.search(pattern, "\n".join(errors))


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        pytest.param("split: {seed: 1}\nsplit: {seed: 2}", "line 2.*split", id="duplicate_key"),
        pytest.param("- a list", "key: value", id="not_a_mapping"),
        pytest.param(
            "validation: {years: [10, 5]}", r"validation\.years.*increase", id="decreasing_horizons"
        ),
        pytest.param(
            "validation: {subgroups: [{by: age}]}",
            r"validation\.subgroups: age.*cuts",
            id="continuous_subgroup_without_cuts",
        ),
        pytest.param("by: [age]", "by: age.*category", id="continuous_grouping_variable"),
    ],
)
def test_invalid_config_file_raises_input_error(tmp_path, text, pattern):
    config_file = tmp_path / "invalid.yaml"
    config_file.write_text(text)
    with pytest.raises(InputError, match=pattern):
        load_study(files=[config_file])


def test_two_runs_are_compared_from_their_released_tables(small_study):
    """An external validation's report compares its results with those of the development study.

    Here `small_study` serves as both, and `release` is its directory of published results. The
    column `aspect` is the kind of statistic, and `group` is the sex.
    """
    previous_run = read_previous_run(small_study.release)[PREVIOUS_RUN]
    assert set(previous_run.aspect) == {"Mean", "Case mix (%)", "Missing (%)", "Performance"}

    released = ReleasedTables.from_directory(
        get_report_spec("main"), small_study.release / "tables"
    )
    report_spec = get_report_spec("external")
    table_spec = next(spec for spec in report_spec.table_specs if spec.table is COMPARISON)
    comparison = table_spec.build(
        load_study(), released.numeric_tables | {PREVIOUS_RUN: previous_run}
    )
    # The run is compared with itself, so each measure has two rows with the same estimate.
    estimates = comparison.groupby(["group", "aspect", "measure"]).estimate
    assert estimates.size().eq(2).all()
    assert estimates.nunique().eq(1).all()

    figure_spec = next(spec for spec in report_spec.figures if spec.name == "comparison")
    figure = figure_spec.draw(comparison[comparison.group == "Women"])
    assert len(figure.axes) == 5  # case mix, missing values and three performance measures


def test_outcome_and_exclusion_overrides_replace_instead_of_merging():
    """Giving only primary care codelists drops the default hospital and death record codelists."""
    definition = {"primary_care": ["heart_failure"]}
    extraction = load_study(
        {"extraction": {"outcome": definition, "exclusion": definition}}
    ).extraction
    assert (
        extraction.outcome.primary_care == extraction.exclusion.primary_care == ("heart_failure",)
    )
    assert extraction.outcome.hospital + extraction.outcome.death_record == ()
    assert extraction.exclusion.hospital == ()
