"""Reading R classes and attributes, from the files that fixtures/write_fixtures.R writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_array_equal

from chariot.cohort.inputs.config_template import generate_study_config
from chariot.cohort.inputs.preparation import prepare_cohort_in_memory
from chariot.cohort.inputs.table import read_table
from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.study.cohort import DataConfig, Predictor
from chariot.study.loading import load_study

FIXTURES = Path(__file__).with_name("fixtures")
RDS = FIXTURES / "classes.rds"
PARQUET = FIXTURES / "classes.parquet"
COLUMNS = ["time", "event", "sbp", "diabetes"]


def build_column_mapping(variant):
    """Return the `data.columns` that reads a variant such as `time_weeks` as the column `time`."""
    return {variant.split("_")[0]: variant}


@pytest.mark.parametrize(
    ("file", "variant", "data_settings"),
    [
        *((RDS, f"time_{name}", {}) for name in ("hours", "days", "weeks", "duration")),
        (RDS, "time_weeks", {"time_unit": "months"}),
        (RDS, "time_units", {"time_unit": "years"}),
        (RDS, "time_hmisc", {"time_unit": "months"}),
        *((RDS, f"event_{name}", {}) for name in ("labelled", "factor", "logical")),
        (RDS, "event_reversed", {"events": {"censored": "Alive", "outcome": "Dead"}}),
        (RDS, "event_reversed", {"events": {"censored": 1, "outcome": 0}}),
        *((RDS, f"sbp_{name}", {}) for name in ("matrix", "as_is", "factor")),
        *((RDS, f"diabetes_{name}", {}) for name in ("haven", "classless", "foreign", "text")),
        *((PARQUET, name, {}) for name in ("time_weeks", "diabetes_haven", "diabetes_classless")),
        (FIXTURES / "compressed.parquet", "diabetes_classless", {}),
        (FIXTURES / "foreign_stata.rds", "diabetes", {}),
        (FIXTURES / "workspace.RData", "sbp", {}),
    ],
)
def test_each_r_class_gives_expected_cohort(
    read_cohort, expected_cohort, file, variant, data_settings
):
    """`variant` is a column that stores an input in another R class, such as `time_weeks`.

    Reading it as that input (`time`), with `data_settings`, must give the expected cohort.
    """
    result = read_cohort(file, columns=build_column_mapping(variant), **data_settings)
    assert_array_equal(result[COLUMNS], expected_cohort[COLUMNS])


@pytest.mark.parametrize(
    ("file", "variant"),
    [
        *((RDS, name) for name in ("integer", "integer64", "tagged", "labelled")),
        *((RDS, name) for name in ("na_values", "na_range")),
        *((PARQUET, name) for name in ("integer64", "na_values")),
    ],
)
def test_each_r_missing_value_type_is_read_as_missing(read_cohort, expected_cohort, file, variant):
    """Each column `sbp_<variant>` stores missing values differently, such as by an SPSS code."""
    result = read_cohort(file, columns={"sbp": f"sbp_{variant}"})
    # write_fixtures.R makes the first 12 values missing.
    assert_array_equal(result.sbp, expected_cohort.sbp.mask(expected_cohort.index < 12))


@pytest.mark.parametrize(
    ("file", "variant", "data_settings", "pattern"),
    [
        (RDS, "event_reversed", {}, "0 = 'Dead'.*data.events"),
        (PARQUET, "event_reversed", {}, "0 = 'Dead'.*data.events"),
        (RDS, "time_divided", {"time_unit": "years"}, "days.*data.time_unit is years"),
        (RDS, "time_units", {}, "years.*data.time_unit is days"),
        (RDS, "time_hmisc", {}, "months.*data.time_unit is days"),
        (RDS, "time_period", {}, "class Period"),
        (RDS, "time_surv", {}, "class Surv"),
        (RDS, "time_date", {}, "column time: .*not a number"),
        (PARQUET, "time_duration", {}, "column time .*durations"),
        (RDS, "sbp_two_columns", {}, "column sbp .*matrix"),
        (RDS, "sbp_list", {}, "column sbp .*a list"),
        (RDS, "sbp_unknown_class", {}, "class pressure"),
        (PARQUET, "sbp_unknown_class", {}, "class pressure"),
        (RDS, "patid_deferred", {}, "row 1, column patid: .*empty"),
        (FIXTURES / "repeated_name.rds", "sbp", {}, "more than one .*sbp"),
    ],
)
def test_ambiguous_r_class_raises_input_error(read_cohort, file, variant, data_settings, pattern):
    """`variant` is a column that stores an input, such as `time`, in a form that is unsafe to read.

    For example, `time_period` is a lubridate Period, and `event_reversed` codes death as 0. A
    time column's unit may also contradict `data_settings`, in which the default unit is days.
    """
    with pytest.raises(InputError, match=pattern):
        read_cohort(file, columns=build_column_mapping(variant), **data_settings)


def test_integer64_ids_keep_every_digit(read_cohort):
    result = read_cohort(RDS, columns={"patid": "patid_integer64"})
    # The file's 60 ids follow 2**53, above which a float64 cannot represent every integer.
    assert list(result.patid) == [str(2**53 + index) for index in range(1, 61)]


def test_dates_are_preserved_in_source_time_zone(read_cohort):
    """`seen_at` is 23:30 in New York, which is the next day in UTC."""
    result = read_cohort(RDS)
    dates = pd.date_range("2010-01-02", periods=60).date
    assert_array_equal(result.seen, dates)
    assert_array_equal(result.seen_at.dt.date, dates)


@pytest.mark.parametrize(
    ("file", "name", "levels"),
    [
        (RDS, "stage_factor", ["3", "1", "2"]),
        (PARQUET, "stage_factor", ["3", "1", "2"]),
        (RDS, "stage_na_level", ["1", "2", "3"]),
        (RDS, "stage_latin1", ["léger", "modéré", "sévère"]),
    ],
)
def test_a_factor_is_a_category_with_its_observed_levels_in_order(file, name, levels):
    """An R factor keeps its level order, but loses unused levels and any NA level.

    The levels of `stage_factor` are 4, 3, 1, 2, and no patient has stage 4.
    """
    source = open_source(file, column_names=[name], name="")
    declarations, _ = infer_predictors(source, [name], DataConfig())
    assert declarations == [{"name": name, "type": "category", "levels": levels}]


def test_unused_columns_of_every_class_can_be_stored(expected_cohort):
    """The file has columns of many R classes, which must not fail when only sbp is used."""
    sbp = {"name": "sbp", "type": "number"}
    study = load_study(
        {"data": {"patients": RDS}, "predictors": [sbp], "model": {"formula": "sbp"}}
    )
    input_tables = (RDS, None, None)  # patients, but no treatment changes or visits
    cohort = prepare_cohort_in_memory(input_tables, study)["all"]
    stored = cohort.read_columns(["patid", "sbp"])
    assert_array_equal(stored.sbp, expected_cohort.set_index("patid").sbp[stored.patid.astype(int)])


def test_prediction_input_is_read_by_value_labels(expected_cohort):
    """`diabetes_haven` codes "Yes" as 0, so it is read correctly only by its value labels.

    `time_weeks` is an R difftime, which is not a valid predictor.
    """
    people = read_table(RDS, [Predictor(name="diabetes_haven", type="flag")])
    assert_array_equal(people.values.diabetes_haven, expected_cohort.diabetes)
    with pytest.raises(InputError, match=r"time_weeks .*durations"):
        read_table(RDS, [Predictor(name="time_weeks", type="number")])


@pytest.mark.parametrize(("column", "unit"), [("time_weeks", "days"), ("time_hmisc", "months")])
def test_template_uses_time_unit_from_column_attributes(column, unit):
    """The study configuration generated from an R file takes its time unit from the time column.

    A difftime in weeks is converted to days. A column that Hmisc labels as months stays in months.
    """
    config_text, _ = generate_study_config(RDS, RDS.name, column_mapping={"time": column})
    config = yaml.safe_load(config_text)
    assert config["data"]["time_unit"] == unit
    # Follow-up ends just before 10 years, so the longest prediction horizon chosen is 5 years.
    assert np.max(config["validation"]["years"]) == 5
