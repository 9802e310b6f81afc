"""The released (published) tables of a model's equation are sufficient to reproduce its risks."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest

from chariot.analyses.hazard_ratios import summarise_regression
from chariot.analyses.model_assembly import assemble_model
from chariot.report.html_report import write_report
from chariot.report.release import write_release_tables
from chariot.report.sections.model import EQUATION_SPECS
from chariot.report.specs import ReportSpec, SectionSpec
from chariot.study.base import to_horizon_days
from chariot.tables import add_key_columns, concat_tables

REPORT_SPEC = ReportSpec("A study", (SectionSpec("The model", "", EQUATION_SPECS),))
FORMULA = (
    "rcs(caltime, 3) + rcs(age, 4) * (smoking + rcs(sbp, 3)) + fp(bmi / 10, [-2, -2])"
    " + log(nonhdl) * diabetes + ethnicity + I((imd - 10) / 5)"
)


class EquationRelease:
    """A model fitted with FORMULA, and the tables of its equation exported for publication."""

    def __init__(self, create_pipeline, directory):
        """Fit one Cox model per sex to synthetic data, and write the tables under `directory`."""
        pipeline = create_pipeline(
            synthetic={"people": 6000, "hazard_multiplier": 4},
            model={"formula": FORMULA, "shrinkage": 0.5},
            validation={"years": [2.5, 10, 40]},
        )
        study = pipeline.study
        self.directory = directory
        groups = {group: pipeline.fit_group(group) for group in study.groups}
        self.model = assemble_model(study, list(groups.values()))
        # Each sex's validation patients, as completed by the first imputation.
        self.patients = {
            group: fitted_group.read_imputed("validation")[0].patients
            for group, fitted_group in groups.items()
        }
        summaries = []
        for group, fitted_group in groups.items():
            development = fitted_group.read_imputed("development").observed
            summary = summarise_regression(
                fitted_group.fit_result.equation, development, study, group
            )
            summaries.append(add_key_columns(summary, group=group))
        results = concat_tables(summaries)
        write_release_tables(REPORT_SPEC, results, study, directory / "tables")
        # The HTML report needs this file, which records the data source and software versions.
        provenance = {
            "data": "",
            "versions": {"chariot": ""},
            "configuration": study.effective_config,
        }
        (directory / "provenance.json").write_text(json.dumps(provenance))

    def read_table(self, name, group):
        """Return the rows for `group` (a sex) of the exported equation table `name`."""
        rows = pd.read_csv(self.directory / "tables" / f"equation_{name}.csv")
        return rows[rows.group == group]

    def evaluate_linear_predictor(self, people, group):
        """Compute the linear predictor of `people` from the exported tables of `group` (a sex)."""
        calendar = self.read_table("calendar", group).iloc[0]
        # The definitions are R expressions, so supply the R functions that they use.
        namespace = dict(people) | {"pmax": np.maximum, "log": np.log, "I": np.asarray}
        # Cap calendar time at its last value in the development data, which is `held_at`.
        namespace[calendar.variable] = np.minimum(people[calendar.variable], calendar.held_at)
        basis_values = {
            row.term: np.asarray(eval(row.definition.replace("^", "**"), namespace), float)
            for row in self.read_table("terms", group).itertuples()
        }
        # An interaction term "a:b" is the product of the basis functions a and b.
        return sum(
            row.coefficient
            * np.prod([basis_values[basis] for basis in row.term.split(":")], axis=0)
            for row in self.read_table("coefficients", group).itertuples()
        )

    def render_report(self):
        """Write the report, and return its HTML with entities unescaped."""
        write_report(REPORT_SPEC, self.directory)
        return html.unescape((self.directory / "report.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def release(create_pipeline, tmp_path_factory):
    """Return a fitted model with the tables of its equation exported for publication."""
    return EquationRelease(create_pipeline, tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("group", ["female", "male"])
def test_released_tables_reproduce_model_risks(release, group):
    """Risks computed from the exported coefficients and baseline survival equal the model's own."""
    equation = release.model.equations[group]
    assert len(equation.fits) > 1  # pooled over imputations
    # At least one interaction (":") involves a nonlinear spline term ("'").
    assert any("'" in name and ":" in name for name in equation.terms.column_names)
    people = release.patients[group].assign(sex=group)
    people = people.astype(dict.fromkeys(people.select_dtypes("number"), float))
    # Repeat each person at a far later calendar time, which the equation must cap.
    people = pd.concat([people, people.assign(caltime=99_999.0)], ignore_index=True)
    linear_predictor = release.evaluate_linear_predictor(people, group)
    # The horizons are 2.5, 10 and 40 years, and the last is beyond follow-up.
    *covered_rows, uncovered_row = release.read_table("baseline", group).itertuples()
    assert len(covered_rows) == 2
    for row in covered_rows:
        ratio = np.exp(linear_predictor - row.centre)
        expected = release.model.predict_risk(people, to_horizon_days(row.years))
        assert np.abs(1 - np.exp(-row.cumulative_hazard * ratio) - expected).max() < 1e-6
        assert np.abs(1 - row.survival**ratio - expected).max() < 1e-6
    assert np.isnan([uncovered_row.survival, uncovered_row.example_risk]).all()


@pytest.mark.parametrize("group", ["female", "male"])
def test_example_is_typical_person_with_model_risk(release, group):
    """The exported example person has typical predictor values, and the model's 10-year risk."""
    rows = release.read_table("person", group).set_index("variable")
    # A categorical predictor has a `level`, and a numeric one has a `value`.
    person = rows.level.where(rows.level.notna(), rows.value).to_dict()
    # The model stores each predictor's mean or mode in each age band.
    typical = release.model.equations[group].typical.values
    assert all(value in typical[name] for name, value in person.items())
    row = release.read_table("baseline", group).set_index("years").loc[10]
    expected = release.model.predict_risk(pd.DataFrame([person | {"sex": group}])).item()
    assert row.example_risk == pytest.approx(expected, abs=1e-8)
    # `example_product` is each coefficient times the person's value of that term.
    total = release.read_table("coefficients", group).example_product.sum()
    assert total == pytest.approx(row.example_linear_predictor, abs=1e-5)


def test_report_shows_full_precision_and_tolerates_missing_tables(release):
    """The HTML report shows every digit of the exported coefficients, and each term's definition.

    Definitions show a variable by its label, such as [Age]. If the exported tables are missing, the
    report omits its equation section.
    """
    cells = set(re.findall("<td>(.*?)</td>", release.render_report()))
    tables = release.directory / "tables"
    coefficients = pd.read_csv(tables / "equation_coefficients.csv", dtype=str)
    assert set(coefficients.coefficient) <= cells
    assert {'[Smoking] == "current"', "Smoking; reference: never"} <= cells
    # The term age' is the first nonlinear term of the age spline.
    spline = release.read_table("terms", "male").set_index("term").definition["age'"]
    assert spline.replace("age", "[Age]") in cells
    moved_directory = tables.rename(release.directory / "hidden")
    assert "equation" not in release.render_report()
    moved_directory.rename(tables)
