"""Runs on a user's own tables: disclosure control of released results, escaping and errors."""

import base64
import os
import re

import numpy as np
import pandas as pd
import pytest
import yaml

from chariot.files import RESOURCE_DIRECTORY

pytestmark = pytest.mark.long

# Text that a spreadsheet, HTML or matplotlib's mathtext would interpret unless it is escaped.
INJECTION_TEXT = '=1+1"><script>$x$'
RARE_PATIENT_COUNT = 7
RARE_MARKER_VALUE = 987.654
RARE_EVENT_DAY = 1237
PATIENT_ID_PATTERN = r"P\d+X"


@pytest.fixture(scope="module")
def patients():
    """A cohort in which 7 patients share a rare `origin`, an extreme `marker` and an event day.

    Seven is below the disclosure threshold of 10, so none of those values may be released.
    """
    rng = np.random.default_rng(1)
    size = 4000
    age = rng.uniform(40, 80, size).round(1)
    marker = rng.normal(100, 10, size).round(1)
    day = np.ceil(rng.exponential(9000 * np.exp(-0.05 * (age - 60)))).astype(int)
    table = pd.DataFrame(
        {
            "patid": [f"P{index}X" for index in range(size)],
            "time": day.clip(max=4000),
            "event": 1 * (day <= 4000),
            "age": age,
            "marker": np.where(rng.random(size) < 0.2, np.nan, marker),
            "origin": rng.choice(["common", "usual"], size),
        }
    )
    rare_values = {
        "origin": "rare",
        "marker": RARE_MARKER_VALUE,
        "event": 1,
        "time": RARE_EVENT_DAY,
    }
    table.loc[: RARE_PATIENT_COUNT - 1, list(rare_values)] = tuple(rare_values.values())
    return table


@pytest.fixture(scope="module")
def create_study(create_study_directory):
    """A function that creates a study directory with a given patient table as read-only input.

    The title and one label are `INJECTION_TEXT`, which is unsafe unless the output escapes it.
    """

    def create_directory(table):
        directory = create_study_directory(
            title=INJECTION_TEXT,
            data={"patients": "my patients.csv"},
            by=[],  # one model for all patients, rather than one per sex
            predictors=[
                {"name": "age", "type": "number"},
                {"name": "marker", "type": "number", "label": INJECTION_TEXT},
                {"name": "origin", "type": "category", "levels": ["common", "usual", "rare"]},
            ],
            imputation={"chains": 2, "iterations": 2, "auxiliary": ""},
            model={"formula": "age + marker + origin", "calendar_time": None},
            validation={"years": [10], "subgroups": [{"by": "origin"}]},
            bootstrap={"samples": 3},
        )
        directory.path.mkdir()
        table.to_csv(directory.path / "my patients.csv", index=False)
        (directory.path / "my patients.csv").chmod(0o444)
        return directory

    return create_directory


@pytest.fixture(scope="module")
def completed_study(create_study, patients):
    directory = create_study(patients)
    directory.run()
    return directory


def iter_released_texts(directory):
    """Yield the (path, text) of each text file among the shareable outputs, `directory.release`.

    SVG images are embedded as base64. Each is removed from the text, decoded and yielded too.
    """
    for path in directory.release.rglob("*.*"):
        if path.suffix != ".png":
            text = path.read_text()
            images = re.findall(r"base64,([\w+/=]+)", text)
            yield path, re.sub(r"base64,[\w+/=]+", "", text)
            yield from ((path, base64.b64decode(image).decode()) for image in images)


def test_rare_subgroup_is_absent_from_all_released_files(completed_study):
    """No shareable output has a patient id, or any value for the 7 patients of origin "rare"."""
    for path, text in iter_released_texts(completed_study):
        # In an SVG, search only between the tags, because a coordinate could match by chance.
        visible_text = " ".join(re.findall(r">([^<]+)<", text)) if "<svg" in text else text
        assert not re.search(PATIENT_ID_PATTERN, visible_text), path
        # All 7 have a `marker` of 987.654 (987.7 if rounded) and an event on day 1237.
        assert not re.search(r"(?<![\d.])(987\.[67]|1237\b)", visible_text), path
    for path in (completed_study.release / "tables").glob("*.csv"):
        table = pd.read_csv(path, dtype=str)
        rare_rows = table[
            table.apply(lambda cells: cells.str.contains("rare", na=False)).any(axis=1)
        ]
        # The only number allowed in their rows is the prediction horizon, `years`.
        numeric_cells = rare_rows.drop(columns=["years"], errors="ignore").apply(
            pd.to_numeric, errors="coerce"
        )
        assert numeric_cells.isna().all(axis=None), path
    # "originrare" would be the name of the coefficient for origin = "rare".
    assert "originrare" not in (completed_study.release / "model.json").read_text()


def test_every_released_count_is_rounded_or_suppressed(completed_study):
    """Each count in the shareable output tables is a multiple of 10, "<10" or empty."""
    count_columns = ["patients", "events", "out_of"]  # `out_of` is a denominator
    for path in (completed_study.release / "tables").glob("*.csv"):
        counts = pd.read_csv(path, dtype=str).filter(count_columns).stack()
        counts = counts.dropna()  # a count is left empty if it would reveal a small count
        assert counts.map(lambda cell: bool(re.fullmatch(r"<10|[1-9]\d*0", cell))).all(), path


def test_labels_are_escaped_and_real_data_are_not_marked_synthetic(completed_study):
    """The study's title and one predictor's label are both `INJECTION_TEXT`.

    Unless it is escaped, that text runs as a script in HTML and as a formula in a spreadsheet.
    """
    assert "<script>" not in (completed_study.release / "report.html").read_text()
    # A leading apostrophe stops a spreadsheet from evaluating the cell as a formula.
    assert f"'{INJECTION_TEXT}" in set(completed_study.read_table("characteristics").variable)
    performance = completed_study.read_table("performance")
    assert "data" not in performance.columns  # the column that marks synthetic results
    # Age has a true effect in these data, so the model discriminates better than chance.
    assert performance.query("key == 'harrell_c'").estimate.min() > 0.6


def test_a_table_replaced_by_an_older_file_is_read_again(completed_study, patients):
    """Snakemake plans to rerun the cohort step, although the changed input predates its outputs."""
    path = completed_study.path / "my patients.csv"
    path.chmod(0o644)
    patients[1:].to_csv(path, index=False)
    os.utime(path, (0, 0))  # set the modification time to 1970
    dry_run = completed_study.run("--dry-run")
    assert "rule prepare_cohort" in dry_run.stdout + dry_run.stderr


@pytest.mark.parametrize(
    ("corrupt_table", "settings", "pattern"),
    [
        (lambda table: table, {"imputation": {"chain": 2}}, r"imputation\.chain: unknown key"),
        (lambda table: table, {"model": {"formula": "age + weight"}}, r"model\.formula:.*weight"),
        (lambda table: table.drop(columns="marker"), {}, "column marker.*missing"),
        (lambda table: pd.concat([table, table[:1]]), {}, "column patid.*repeated"),
        (lambda table: table.assign(time=0), {}, "column time.*0 or less"),
        (lambda table: table.assign(origin="Mars"), {}, "column origin"),
        (lambda table: table.assign(event=0), {}, "no events"),
    ],
    ids=[
        "unknown_key",
        "undeclared_predictor",
        "missing_column",
        "duplicate_id",
        "zero_follow_up",
        "unknown_level",
        "no_events",
    ],
)
def test_invalid_study_fails_early_with_error_message(
    create_study, patients, corrupt_table, settings, pattern
):
    """The run stops before preparing the cohort, with no traceback or patient id in its error."""
    directory = create_study(corrupt_table(patients))
    process = directory.try_run(**settings)
    assert process.returncode
    assert re.search(pattern, process.stderr[-900:]), process.stderr  # near the end of the output
    assert "Traceback" not in process.stderr
    assert not re.search(PATIENT_ID_PATTERN, process.stderr)
    assert not list(directory.path.glob("results/patient_level/*/prepared"))


def test_unknown_variation_key_is_reported_without_traceback(create_study, patients):
    """The sensitivity analysis named "few" misspells the setting `chains` as `chain`."""
    variation = {"name": "few", "label": "Few", "settings": {"imputation": {"chain": 2}}}
    process = create_study(patients).try_run("sensitivity", sensitivity={"variations": [variation]})
    assert process.returncode
    assert "sensitivity_few: imputation.chain: unknown key" in process.stderr
    assert "Traceback" not in process.stderr


def test_the_framingham_example_runs_on_real_data(reference_directory, create_study_directory):
    """Three analyses of the Framingham data each give a plausible C statistic or AUC.

    They are the main Cox model ("all"), a competing risks model, and a comparison of machine
    learning algorithms ("learners").
    """
    settings = yaml.safe_load((RESOURCE_DIRECTORY / "config/examples/framingham.yaml").read_text())
    settings["data"] |= {
        name: str(reference_directory / f"framingham/{name}.csv")
        for name in ("patients", "changes")
    }
    directory = create_study_directory(**settings)
    # A tuning grid of None omits that algorithm, to save time.
    grids = dict.fromkeys(["neural_network", "random_forest", "support_vector_machine"])
    directory.run(
        "all",
        "competing_risks",
        "learners",
        imputation={"chains": 3, "iterations": 5},
        validation={"years": [10]},
        bootstrap={"samples": 10},
        competing_risks={"samples": 10, "years": [10]},
        learners={"grids": grids},
    )
    for table, measure in [
        (directory.read_table("performance"), "Harrell's C"),
        (directory.read_table("discrimination", "competing_risks"), "AUC"),
        (directory.read_table("classification", "learners"), "AUC"),
    ]:
        assert table.estimate[table.measure == measure].between(0.68, 0.8).all()
    # The data include treatment changes, so two further tables are produced: performance with
    # inverse probability weighting ("route_performance"), and estimated treatment effects.
    assert len(directory.read_table("route_performance"))
    assert "antihypertensive" in set(directory.read_table("estimated_effects").effect)
