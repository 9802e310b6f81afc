"""The tutorial's breast cancer model, developed on the Rotterdam data and validated on GBSG."""

import json
import re
import shutil

import pandas as pd
import pytest

import chariot
from chariot.files import RESOURCE_DIRECTORY

TUTORIAL_TEXT = (RESOURCE_DIRECTORY / "docs/tutorials/own-study.md").read_text(encoding="utf-8")
CHARIOT_TERMS_PATTERN = r"(?i)statin|cardiovascular|\bcvd\b|smok|cholesterol|antihypertensive"


def find_code_block(language, substring):
    """Return the tutorial's first fenced `language` code block that contains `substring`."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL_TEXT, re.MULTILINE | re.DOTALL)
    return next(text for text in blocks if substring in text)


@pytest.fixture(scope="module")
def data_directory(reference_directory, tmp_path_factory):
    """A directory with the two CSV files that the tutorial reads."""
    directory = tmp_path_factory.mktemp("breast")
    for name in ("rotterdam", "gbsg"):
        shutil.copy(reference_directory / "validation" / f"{name}.csv", directory)
    return directory


@pytest.fixture(scope="module")
def example_namespace(data_directory):
    """Run the tutorial's Python example and return its global variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data_directory)
        exec(find_code_block("py", "chariot.develop"), namespace := {})
    return namespace


@pytest.fixture(scope="module")
def r_results(reference_directory):
    """Coefficients, standard errors and validation metrics computed in R."""
    return json.loads((reference_directory / "validation/rotterdam_gbsg.json").read_text())


@pytest.mark.parametrize(
    ("column", "r_key"), [("estimate", "coefficients"), ("standard_error", "standard_errors")]
)
def test_documented_coefficients_match_r(example_namespace, r_results, column, r_key):
    actual = example_namespace["results"].coefficients[column].tolist()
    # "basic" is the name of this model in the R results.
    assert actual == pytest.approx(list(r_results["basic"][r_key].values()), abs=1e-6)


def test_documented_risks_and_metrics_match_r(example_namespace, r_results, reference_directory):
    """The tutorial's 5-year risks and validation metrics in GBSG equal those computed in R."""
    results = example_namespace["results"]
    gbsg = example_namespace["gbsg"]
    # "basic" is the name of this model in the R results.
    risks = pd.read_csv(reference_directory / "validation/gbsg_risks.csv").basic
    assert chariot.predict(results.model, gbsg, years=5).risk.tolist() == pytest.approx(
        risks, abs=1e-6
    )

    # The horizon is 1,826 days in chariot and 1,826.25 in R, so patients censored on day 1,826
    # reach it only in chariot. Censor them a day earlier to match R.
    is_censored_at_horizon = ((gbsg.time * 365.25).round() == 1826) & (gbsg.event == 0)
    r_equivalent = gbsg.assign(time=gbsg.time.mask(is_censored_at_horizon, 1825 / 365.25))
    marginal_results = chariot.validate(
        results.model,
        r_equivalent,
        data={"time_unit": "years"},
        validation={"censoring": "marginal"},  # one censoring distribution for all patients
    )
    actual = marginal_results.measures.query("years == 5").set_index("measure").estimate
    expected_metrics = {
        key: value for key, value in r_results["validation"]["basic"].items() if key in actual
    }
    assert len(expected_metrics) == 12  # guards against skipping a metric whose name differs
    assert actual[list(expected_metrics)].to_dict() == pytest.approx(expected_metrics, abs=1e-4)
    # The tutorial's internal validation uses all 2,982 Rotterdam patients.
    assert set(results.measures.patients) == {2982}


def read_table_texts(release_directory):
    """Map each exported CSV table's file name to its text."""
    return {path.name: path.read_text() for path in release_directory.glob("tables/*.csv")}


@pytest.mark.long
def test_workflow_tables_match_api_and_omit_chariot_terms(
    example_namespace, data_directory, run_chariot
):
    """The tutorial gives the same tables and model from the command line as from Python.

    No output of this breast cancer study may mention the default study's cardiovascular terms.
    """
    settings = find_code_block("yaml", "# rotterdam.yaml")
    assert len(settings.splitlines()) < 15  # the tutorial's configuration must stay short
    (data_directory / "rotterdam.yaml").write_text(settings)
    (data_directory / "gbsg.yaml").write_text(find_code_block("yaml", "# gbsg.yaml"))
    assert run_chariot("init", data_directory).returncode == 0
    for arguments in (
        ["--configfile", "rotterdam.yaml"],
        ["external", "--configfile", "gbsg.yaml"],
    ):
        process = run_chariot("run", *arguments, cwd=data_directory)
        assert process.returncode == 0, process.stderr[-3000:]
    # The command line writes results/release, and the tutorial's Python example wrote release.
    workflow_directory = data_directory / "results" / "release"
    api_directory = data_directory / "release"
    assert read_table_texts(workflow_directory) == read_table_texts(api_directory)
    workflow_model = (workflow_directory / "model.json").read_text()
    assert workflow_model == (api_directory / "model.json").read_text()

    # Export the Python example's external validation, and compare it in the same way.
    example_namespace["external"].release(data_directory / "external")
    workflow_tables = read_table_texts(workflow_directory / "external")
    api_tables = read_table_texts(data_directory / "external")
    # Only the workflow has the development study's files. It compares its results with them, and
    # can check them for patients who are in both cohorts (overlap.csv).
    assert set(workflow_tables) - set(api_tables) == {"earlier_run.csv", "comparison.csv"}
    differing_tables = {name for name in api_tables if api_tables[name] != workflow_tables[name]}
    assert differing_tables <= {"overlap.csv"}
    for path in workflow_directory.rglob("*.*"):
        if path.suffix != ".png":
            # Remove embedded base64 data, which could contain a term by chance.
            text = re.sub(r"base64,[^\"]+", "", path.read_text())
            assert not re.search(CHARIOT_TERMS_PATTERN, text), path.name
    # This model has no statin intervention, and the error names the setting that provides one.
    predict_process = run_chariot(
        "predict",
        "--model",
        workflow_directory / "model.json",
        "gbsg.csv",
        "--years",
        5,
        "--scenario",
        "statin",
        cwd=data_directory,
    )
    assert "extends: chariot" in predict_process.stderr


def test_imported_equation_is_validated_without_config(
    example_namespace, data_directory, run_chariot
):
    """A published equation is imported, then validated with no configuration file.

    Its only predictor is the binary `grade3`, and its 5-year baseline survival is 0.6. The mean
    predicted risk must therefore equal the mean of 1 − 0.6^exp(0.36 × grade3).
    """
    (data_directory / "equation.yaml").write_text(
        "title: Grade alone\noutcome: recurrence or death\n"
        "predictors: [{name: grade3, type: flag}]\ncoefficients: {grade3: 0.36}\n"
        "baseline_survival: {5: 0.6}\ncentre: 0\n"
    )
    import_process = run_chariot(
        "import-model", "equation.yaml", "equation.json", cwd=data_directory
    )
    assert import_process.returncode == 0, import_process.stderr
    results = chariot.validate(
        data_directory / "equation.json", example_namespace["gbsg"], data={"time_unit": "years"}
    )
    expected = (1 - 0.6 ** (2.718281828 ** (0.36 * example_namespace["gbsg"].grade3))).mean()
    assert results.measures.set_index("measure").estimate["mean_risk"] == pytest.approx(expected)
    # The tutorial's own model limits follow-up to 5 years, so its baseline hazard ends on day 1826.
    tutorial_equation = example_namespace["results"].model.equations["all"]
    assert tutorial_equation.days[-1] == 1826
