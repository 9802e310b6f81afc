"""Each report states its estimand, uses that estimand's terms, and prints its true equation."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import chariot
from chariot.pipeline.step import MAIN
from chariot.report.publishing import rerender_release
from chariot.targets import get_report_spec

FORMULA = "age + rcs(marker, 3) + stage"
SURVIVAL_TERMS = (
    r"horizon|follow-up|followed from|person.years|censor|hazard|cox(?!-snell)|kaplan|\bnan\b"
)


def simulate_patients(seed, patient_count=3000):
    """Simulate an outcome whose competing event, death, is far more common in older patients."""
    rng = np.random.default_rng(seed)
    age = rng.uniform(60, 95, patient_count)
    marker = rng.normal(size=patient_count)
    stage = rng.choice(["early", "late"], patient_count)
    outcome_rate = 0.025 * np.exp(0.03 * (age - 75) + 0.4 * marker + 0.4 * (stage == "late"))
    death_rate = 0.12 * np.exp(0.1 * (age - 75))
    # The rows are the years to censoring, the outcome and death, so the index is the event code.
    years = np.array(
        [
            rng.uniform(1, 25, patient_count),
            rng.exponential(1 / outcome_rate),
            rng.exponential(1 / death_rate),
        ]
    )
    return pd.DataFrame(
        {
            "time": np.ceil(365.25 * years.min(axis=0)),
            "event": years.argmin(axis=0),
            "age": age,
            "marker": marker,
            "stage": stage,
        }
    )


def simulate_binary_patients(seed):
    """Simulate a binary outcome, with a tenth of the values of `marker` missing."""
    patients = simulate_patients(seed).drop(columns="time")
    return patients.assign(
        event=1 * (patients["event"] == 1),
        marker=patients["marker"].mask(patients.index % 10 == 0),
    )


def develop_and_release(directory, patients, **sections):
    """Develop a model with few resamples, export its results to `directory`, and return that."""
    sections = {"bootstrap": {"samples": 2}, "imputation": {"chains": 2}} | sections
    return chariot.develop(patients, FORMULA, **sections).release(directory).parent


def read_report(directory):
    """Return the text of the report's body, without HTML tags."""
    page = (directory / "report.html").read_text().partition("<body>")[2]
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


def read_findings(directory):
    """Return findings.txt on one line."""
    return " ".join((directory / "findings.txt").read_text().split())


def read_table(directory, name):
    return pd.read_csv(directory / "tables" / f"{name}.csv")


def compute_linear_predictor(directory, coefficient_table, people):
    """Compute a linear predictor from the released term definitions and coefficients."""
    # The definitions are R expressions, so supply the R function that they use.
    namespace = dict(people) | {"pmax": np.maximum}
    definitions = read_table(directory, "equation_terms").set_index("term")["definition"]
    return sum(
        row.coefficient * np.asarray(eval(definitions[row.term].replace("^", "**"), namespace))
        for row in read_table(directory, coefficient_table).itertuples()
    )


@pytest.fixture(scope="module")
def incidence_release(tmp_path_factory):
    """The exported results of a model of cumulative incidence.

    Some values of `marker` are missing, so that the baseline hazard is pooled over imputations.
    """
    patients = simulate_patients(seed=1)
    patients.loc[::10, "marker"] = np.nan
    directory = tmp_path_factory.mktemp("incidence")
    return develop_and_release(directory, patients, validation={"years": ["200 days", 3.3, 10]})


@pytest.fixture(scope="module")
def net_risk_release(tmp_path_factory):
    """The exported results of a model of net risk, which censors competing deaths.

    Deaths are common, so net risk is far above the cumulative incidence.
    """
    return develop_and_release(
        tmp_path_factory.mktemp("net_risk"),
        simulate_patients(seed=1, patient_count=6000),
        model={"competing_events": "censor"},
        validation={"years": [10], "threshold": 0.3},
    )


@pytest.fixture(scope="module")
def logistic_release(tmp_path_factory):
    """The directory of a logistic model's exported results."""
    return develop_and_release(
        tmp_path_factory.mktemp("logistic"),
        simulate_binary_patients(seed=1),
        model={"family": "logistic"},
        validation={"subgroups": [{"by": "stage"}]},
    )


def test_csv_files_reproduce_cumulative_incidence(incidence_release):
    """Cumulative incidence computed from the exported CSV files matches that from model.json."""
    people = simulate_patients(seed=2, patient_count=50)
    model = chariot.load_model(incidence_release / "model.json")
    outcome_predictor, competing_predictor = (
        compute_linear_predictor(incidence_release, table, people)
        for table in ("equation_coefficients", "equation_competing_coefficients")
    )
    hazards = read_table(incidence_release, "equation_hazards")
    horizons = read_table(incidence_release, "equation_cumulative_incidence")
    assert horizons["day"].tolist() == [200, 1205, 3652]  # 200 days, 3.3 years and 10 years
    # The report's example patient. A categorical variable has a `level`; any other has a `value`.
    example_rows = read_table(incidence_release, "equation_person").set_index("variable")
    example = pd.DataFrame(
        [example_rows["level"].astype(object).fillna(example_rows["value"]).to_dict()]
    )
    for horizon in horizons.itertuples():
        steps = hazards[hazards["day"] <= horizon.day]
        # Cumulative hazards, with one row per person and one column per tabulated day. Each
        # `centre` is the linear predictor at which that cause's baseline hazard applies.
        outcome = np.outer(np.exp(outcome_predictor - horizon.centre), steps["outcome_hazard"])
        total = outcome + np.outer(
            np.exp(competing_predictor - horizon.competing_centre), steps["competing_hazard"]
        )
        # The probability of a first event in each interval. The outcome's share of it is the
        # outcome's share of the hazard increment.
        either_event = np.exp(-total[:, :-1]) * (1 - np.exp(-np.diff(total)))
        risk = np.nansum(either_event * np.diff(outcome) / np.diff(total), axis=1)
        assert risk == pytest.approx(model.predict_risk(people, horizon.day), abs=1e-6)
        assert horizon.example_risk == pytest.approx(model.predict_risk(example, horizon.day)[0])


def test_cumulative_incidence_report_names_its_methods(incidence_release):
    report = read_report(incidence_release)
    findings = read_findings(incidence_release)
    assert "Each risk is the cumulative incidence of the outcome" in findings
    assert "Wolbers's C" in findings
    assert "Harrell" not in findings
    for term in ("cause-specific Cox", "Aalen-Johansen", "Fine-Gray", "Cause-specific Harrell's C"):
        assert term in report
    assert not re.findall(r"treated as censoring|Uno's C|[Nn]et risk|\$", report)
    # One coefficient for age, two for the spline of `marker`, and one for stage.
    assert len(read_table(incidence_release, "competing_coefficients")) == 4
    # This table belongs only to an equation of net risk.
    assert not (incidence_release / "tables/equation_baseline.csv").exists()


def test_short_horizon_is_shown_in_days(incidence_release):
    """A horizon of 200 days is shown as "200 days", not as a fraction such as "0.55 years"."""
    report = read_report(incidence_release)
    assert "within 200 days, 3.3 years and 10 years" in report
    assert not re.findall(r"0\.\d+ years", report)
    figures = incidence_release / "figures"
    assert "Predicted 200-day risk" in (figures / "calibration_200_days.svg").read_text()
    assert (figures / "calibration_10_years.svg").exists()


def test_report_warns_if_released_model_has_no_competing_hazard(tmp_path):
    """Disclosure control removes a hazard that is based on only 7 competing deaths (event 2).

    The exported equation then gives net risk, and has no tables for the competing event.
    """
    patients = simulate_patients(seed=1)
    surplus_deaths = patients.index[patients["event"] == 2][7:]
    patients.loc[surplus_deaths, "event"] = 0
    develop_and_release(tmp_path, patients, validation={"years": [5]})
    assert "model.json and the equation give net risk" in read_findings(tmp_path)
    table_names = {path.stem for path in tmp_path.glob("tables/equation_*")}
    assert table_names == {
        f"equation_{name}" for name in ("baseline", "coefficients", "person", "terms")
    }


@pytest.mark.parametrize("is_external", [False, True])
def test_net_risk_findings_compare_with_cumulative_incidence(
    net_risk_release, is_external, tmp_path
):
    """The summary of findings warns when allowing for competing deaths changes the conclusion.

    At a risk threshold of 30%, net benefit is positive if deaths are censored, but negative if they
    are competing events.
    """
    directory = net_risk_release
    if is_external:
        model = chariot.load_model(net_risk_release / "model.json")
        settings = {"years": [10], "threshold": 0.3}
        results = chariot.validate(model, simulate_patients(seed=2), validation=settings)
        directory = results.release(tmp_path).parent
    findings = read_findings(directory)
    assert "Each risk is the net risk of the outcome" in findings
    ratios = read_table(directory, "cumulative_incidence_performance").set_index("key")["estimate"]
    # `[:-1]` drops the last digit, because the findings round to significant figures.
    assert f"observed/expected is: {ratios['observed_over_expected']:.2f}"[:-1] in findings
    assert read_table(directory, "cumulative_incidence_net_benefit")["net_benefit"].item() < 0
    assert "changes the conclusion at the threshold of 30%" in findings


def test_release_without_estimand_table_is_redrawn_as_net_risk(net_risk_release, tmp_path):
    """Older versions exported no estimand.csv, so their regenerated reports assume net risk."""
    directory = net_risk_release.copy(tmp_path / "release")
    (directory / "tables/estimand.csv").unlink()
    rerender_release(directory, lambda _: get_report_spec(MAIN), analysis_names=(), processes=1)
    # "Performance" begins the next sentence, which shows that no clause was appended.
    assert "which treats any competing events as censoring. Performance" in read_findings(directory)


def test_csv_files_reproduce_logistic_probability(logistic_release):
    people = simulate_patients(seed=2, patient_count=50)
    intercept = read_table(logistic_release, "equation_intercept")["intercept"].item()
    log_odds = intercept + compute_linear_predictor(
        logistic_release, "equation_coefficients", people
    )
    expected = chariot.load_model(logistic_release / "model.json").predict_risk(people, None)
    assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("is_external", [False, True])
def test_logistic_release_has_no_survival_terms(logistic_release, is_external, tmp_path):
    directory = logistic_release
    if is_external:
        model = chariot.load_model(logistic_release / "model.json")
        directory = chariot.validate(model, simulate_binary_patients(2)).release(tmp_path).parent
    findings = read_findings(directory)
    for text in ("Each risk is the probability of", "AUC", "Calibration intercept", "Net benefit"):
        assert text in findings
    figure_texts = [
        text
        for path in directory.glob("figures/*.svg")
        for text in re.findall(r">([^<]+)</text>", path.read_text())
    ]
    assert "Predicted risk (%)" in figure_texts
    # An external validation fits no coefficients, so it has no figure of odds ratios.
    assert ("Odds ratio (95% CI)" in figure_texts) != is_external
    manifest = (directory / "manifest.csv").read_text()
    text = " ".join([read_report(directory), findings, manifest, *figure_texts])
    assert not re.findall(SURVIVAL_TERMS, text, re.IGNORECASE)
