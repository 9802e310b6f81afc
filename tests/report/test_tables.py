"""Formatting of constructed result tables for the report."""

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.report.formatting import create_measure_columns_view
from chariot.report.release import ReleasedTables, write_table
from chariot.report.sections.interventions import EFFECTS_TABLE
from chariot.report.study import REPORT_SPEC
from chariot.study.loading import load_study


def test_non_estimable_horizon_does_not_hide_earlier_horizon():
    """The 10-year column has no estimate, so it is omitted, unless it is the only horizon."""
    table = pd.DataFrame(
        {
            "group": "Everyone",
            "years": [5, 10],
            "measure": "slope",
            "label": "Calibration slope",
            "estimate": [0.9, np.nan],
            "note": [None, "not estimable: follow-up does not reach this horizon"],
        }
    )
    format_table = create_measure_columns_view(["group"], ["slope"])
    assert format_table(table).to_dict("records") == [
        {"group": "Everyone", "Calibration slope, 5 years": "0.900"}
    ]
    assert format_table(table[1:])["Calibration slope, 10 years"].tolist() == [table["note"][1]]


def get_table_spec(schema):
    """Return the main report's specification for the table with this `schema`."""
    return next(table_spec for table_spec in REPORT_SPEC.table_specs if table_spec.table is schema)


def test_subgroup_is_described_as_imputed_only_when_imputed():
    """The note on subgroup performance names a variable only if its missing values were imputed.

    Ethnicity and Region both have missing values, but at first neither is imputed. Adding Ethnicity
    to the table of imputation diagnostics (`IMPUTATION_TRACE`) marks it as imputed.
    """
    result_tables = {
        schemas.SUBGROUP_PERFORMANCE: pd.DataFrame({"subgroup": ["Ethnicity", "Region"]}),
        schemas.CHARACTERISTICS: pd.DataFrame(
            {"variable": ["Ethnicity", "Region"], "level": schemas.MISSING, "percent": [12.1, 3]}
        ),
    }
    build_note = get_table_spec(schemas.SUBGROUP_PERFORMANCE).build_note
    assert build_note(result_tables) == ""
    result_tables[schemas.IMPUTATION_TRACE] = pd.DataFrame({"variable": ["Ethnicity"]})
    assert "Imputed where it was not recorded: Ethnicity (12.1% missing). " in build_note(
        result_tables
    )


def test_a_floor_of_0_is_listed_with_its_effect():
    """A floor of 0 appears in the report's table of effects, rather than being treated as unset.

    Lowering a risk factor below its floor has no further effect on risk.
    """
    study = load_study({"interventions": {"factors": {"nonhdl": {"floor": 0}}}})
    changes = get_table_spec(EFFECTS_TABLE).build(study, {})["change"].tolist()
    assert "Non-HDL cholesterol, per mmol/L (floor 0)" in changes


def test_negative_range_is_displayed_without_csv_escape(tmp_path):
    """The CSV file prefixes "-3 to 3" with an apostrophe, so spreadsheets see no formula.

    Loading the table for the report removes the apostrophe.
    """
    row = {"group": "Everyone", "variable": "Z score", "range": "-3 to 3", "patients": "20"}
    write_table(pd.DataFrame([row]), is_synthetic=False, path=tmp_path / "outside_range.csv")
    assert "'-3 to 3" in (tmp_path / "outside_range.csv").read_text()
    loaded = ReleasedTables.from_directory(REPORT_SPEC, tmp_path).text_tables[schemas.OUTSIDE_RANGE]
    assert loaded.to_dict("records") == [row]
