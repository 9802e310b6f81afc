"""Tests of the default study's release (results cleared for export), and of what gets rerun."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import chariot
from chariot.files import PACKAGE_DIRECTORY
from chariot.study.loading import load_study
from chariot.targets import get_step
from chariot.workflow import digests

PAPER_OUTPUTS = {
    "tables": ["effects", "characteristics", "example", "cohort_flow", "performance", "codelists"],
    "figures": [
        *("causal_graph", "calibration_10_years", "discrimination", "incidence", "cohort_flow"),
        *("visits_risk_layer_10_years_women", "visits_interventions_10_years_men"),
        *("instability_women", "routes_10_years", "hazard_ratios_men", "imputation_trace_men"),
    ],
}


def list_relative_paths(directory):
    """Return the relative path of each non-hidden file with an extension under `directory`."""
    return {
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*.*")
        if path.name[0] != "."
    }


def list_main_release_files(release):
    """Return the main study's files in `release`, without the other analyses' subdirectories."""
    return {
        name
        for name in list_relative_paths(release)
        # A file at the top level, or directly in tables/ or figures/.
        if re.fullmatch(r"((tables|figures)/)?[^/]+", name)
    }


def list_scheduled_rules(directory, *targets, **settings):
    """Return the Snakemake rules that would run to build `targets` under the changed `settings`."""
    dry_run = directory.run("--dry-run", *targets, **settings)
    return set(re.findall(r"^(?:local)?rule (\w+):", dry_run.stdout + dry_run.stderr, re.MULTILINE))


def hash_with_edited_module(compute_digests, module):
    """Return `compute_digests()`, which hashes source code, as if `module` had been edited.

    The edit is simulated by appending "#" when the file is read. None means no edit.
    """
    edited_path = module and PACKAGE_DIRECTORY / module
    assert edited_path is None or edited_path.is_file()
    original_read_bytes = Path.read_bytes

    def read_edited_bytes(path):
        return original_read_bytes(path) + (b"#" if path == edited_path else b"")

    def clear_caches():
        digests.hash_source.cache_clear()
        digests.hash_step_source.cache_clear()
        digests._hash_type_sources.cache_clear()

    clear_caches()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "read_bytes", read_edited_bytes)
            return compute_digests()
    finally:
        clear_caches()


def find_changed_digests(compute_digests, module):
    """Return the keys of the dict `compute_digests()` whose values change if `module` is edited."""
    original = hash_with_edited_module(compute_digests, None)
    edited = hash_with_edited_module(compute_digests, module)
    return {key for key in original if edited[key] != original[key]}


def test_release_has_paper_outputs_and_manifest_lists_every_file(small_study):
    released = list_main_release_files(small_study.release)
    assert {f"tables/{name}.csv" for name in PAPER_OUTPUTS["tables"]} <= released
    assert {f"figures/{name}.png" for name in PAPER_OUTPUTS["figures"]} <= released
    manifest = pd.read_csv(small_study.release / "manifest.csv")
    assert set(manifest.file) == released
    # The manifest gives each file's smallest count. Disclosure control suppresses counts below 10.
    assert manifest.smallest_count.min() == 10


def test_every_output_is_marked_synthetic(small_study):
    for name in list_main_release_files(small_study.release):
        if not name.endswith(".png"):
            assert "synthetic" in (small_study.release / name).read_text().lower(), name


def test_report_is_self_contained_and_states_limitations(small_study):
    """Images are embedded, links resolve, and the report states three limitations."""
    page = (small_study.release / "report.html").read_text()
    assert not re.search(r"""src=["'](?!data:)""", page)  # every `src` is an inline data URL
    for href in re.findall(r'href="([^#].*?)"', page):  # every link except "#" links in the page
        assert (small_study.release / href).is_file(), href
    assert "cannot test them" in page  # the assumed treatment effects
    assert "no clinical review" in page  # the codelists
    assert "2 chains of 2 iterations" in page  # too few imputations


def test_example_risks_are_reproduced_internally_but_withheld_from_release(small_study):
    """The model is saved twice: before disclosure control (internal) and after it (released).

    The internal model reproduces the example person's risks. The released model and table withhold
    those risks, because too few patients of that person's ethnicity have an event.
    """
    internal_directory = small_study.path / "results/patient_level/main"
    internal_model = chariot.load_model(internal_directory / "model/model.json")
    # Binary predictors that the example does not set are 0.
    flags = {
        predictor.name: 0 for predictor in internal_model.predictors if predictor.type == "flag"
    }
    person = flags | internal_model.interventions.example[0].person
    # The first two rows are the risks without and with a statin.
    expected = pd.read_parquet(internal_directory / "summaries/example/example.parquet").risk[:2]
    risks = chariot.predict(internal_model, person, ["statin"]).iloc[0]
    assert risks.tolist() == pytest.approx(expected.tolist())
    released_model_path = small_study.release / "model.json"
    assert chariot.predict(released_model_path, person, ["statin"]).isna().all(axis=None)
    assert small_study.read_table("example").risk.isna().all()
    # White ethnicity has enough events, so the two models agree.
    white_person = person | {"ethnicity": "white"}
    pd.testing.assert_frame_equal(
        chariot.predict(internal_model, white_person, ["statin"]),
        chariot.predict(released_model_path, white_person, ["statin"]),
    )


def test_provenance_has_versions_seeds_and_digests(small_study):
    """provenance.json records the seeds, settings, package versions and raw input files' hashes."""
    provenance = json.loads((small_study.release / "provenance.json").read_text())
    assert provenance["seeds"]["imputation.seed"] == 1
    assert provenance["configuration"]["synthetic"]["people"] == 12_000
    assert "duckdb" in provenance["versions"]
    assert any("delivery/" in name for name in provenance["input_sha256"])


def test_release_and_logs_contain_no_patient_ids(small_study):
    patients = small_study.path / "results/patient_level/main/cohort/patients.parquet"
    patids = set(pd.read_parquet(patients, columns=["patid"]).patid)
    for directory in (small_study.release, small_study.path / "logs"):
        for name in list_relative_paths(directory):
            text = (directory / name).read_text(errors="ignore")
            long_numbers = set(re.findall(r"\d{7,}", text))  # any shorter id could match by chance
            assert not patids & long_numbers, name


def test_second_run_schedules_no_jobs(small_study):
    assert "Nothing to be done" in small_study.run().stderr


@pytest.mark.parametrize(
    ("change", "rerun_rule", "skipped_rule"),
    [
        ({"model": {"effects": {"statin": {"ratio": 0.7}}}}, "fit_model", "impute"),
        ({"extraction": {"episode_days": 90}}, "extract_cohort", "scan_delivery"),
        ({"bootstrap": {"seed": 2}}, "refit_bootstraps", "validate_model"),
        ({"disclosure": {"rounding": 5}}, "release_study", "fit_model"),
    ],
)
def test_changed_setting_reruns_only_dependent_rules(small_study, change, rerun_rule, skipped_rule):
    """After `change` to the settings, `rerun_rule` and the final rule (release_study) must rerun.

    Neither `skipped_rule` nor the simulation of raw data (generate_delivery) depends on the change.
    """
    rules = list_scheduled_rules(small_study, **change)
    assert {rerun_rule, "release_study"} <= rules
    assert not {skipped_rule, "generate_delivery"} & rules


@pytest.mark.parametrize(
    ("module", "expected_rules"),
    [
        ("analyses/development.py", {"fit_model"}),
        ("stats/imputation/pmm.py", {"impute", "fit_model"}),
    ],
)
def test_rule_digest_covers_only_source_that_rule_imports(module, expected_rules):
    """Editing `module` must change the source code digest of only the rules that import it.

    A Snakemake rule reruns when its digest changes. The three rules tested copy the raw data to
    Parquet (scan_delivery), impute missing values and fit the model.
    """

    def compute_rule_digests():
        steps = {name: digests.hash_step_source(get_step(name)) for name in ("impute", "fit_model")}
        return steps | {"scan_delivery": digests.hash_source("scan_delivery.py")}

    assert find_changed_digests(compute_rule_digests, module) == expected_rules


@pytest.mark.long
def test_figures_are_redrawn_from_the_released_tables_alone(small_study, create_study_directory):
    export_study = create_study_directory()
    shutil.copytree(small_study.release / "tables", export_study.release / "tables")
    for name in ("provenance.json", "model.json"):  # the report links to model.json if it exists
        shutil.copy(small_study.release / name, export_study.release)
    export_study.run("figures")
    assert not (export_study.path / "results" / "patient_level").exists()
    for name in list_relative_paths(small_study.release / "figures"):
        redrawn, original = (
            study.release / "figures" / name for study in (export_study, small_study)
        )
        assert redrawn.read_bytes() == original.read_bytes(), name
    assert (export_study.release / "report.html").read_text() == (
        small_study.release / "report.html"
    ).read_text()


@pytest.mark.long
def test_sensitivity_reuses_main_study_imputations(small_study):
    """A sensitivity analysis that changes only the model reuses the main study's imputations.

    - "No offsets" ignores treatment during follow-up, which lowers the mean predicted risk.
    - "Inapplicable" edits a term that is not in the formula, so it is skipped.
    """
    variations = [
        {"name": "none", "label": "No offsets", "settings": {"model": {"effect_multiplier": 0}}},
        {"name": "odd", "label": "Inapplicable", "formula_edits": {"absent": ""}},
    ]
    assert "impute" not in list_scheduled_rules(
        small_study, "sensitivity", sensitivity={"variations": variations}
    )
    small_study.run("sensitivity", sensitivity={"variations": variations})
    statuses = small_study.read_table("variations", "sensitivity").status
    assert statuses.str.split(":").str[0].tolist() == ["run", "skipped"]

    comparison = small_study.read_table("comparison", "sensitivity")
    compared_c, main_c = (
        table[table.measure == "Harrell's C"]
        for table in (comparison, small_study.read_table("performance"))
    )
    # The main study and the variation each have one row per sex.
    assert compared_c.variation.tolist() == ["The study"] * 2 + ["No offsets"] * 2
    assert compared_c.estimate[:2].tolist() == main_c.estimate.tolist()

    differences = small_study.read_table("differences", "sensitivity").query("key == 'mean_risk'")
    means = comparison.query("key == 'mean_risk'").estimate.to_numpy()
    main_means, variation_means = means[:2], means[2:]
    # The tolerance allows for rounding in the released tables.
    assert differences.estimate.tolist() == pytest.approx(variation_means - main_means, abs=2e-4)
    assert (differences.upper < 0).all()


@pytest.mark.parametrize("module", ["study/effects.py", "study/analysis.py"])
def test_editing_config_class_source_changes_digest_of_dependent_rules(module):
    """A rule that uses a settings object must rerun if the source code of its class changes.

    The digest of the object `study.model` changes; that of its formula, a plain string, does not.
    """
    study = load_study()

    def compute_config_digests():
        values = {"model": study.model, "model.formula": study.model.formula}
        return {key: digests.hash_config_source(value) for key, value in values.items()}

    assert find_changed_digests(compute_config_digests, module) == {"model"}
