"""Inference of predictor types, and of a configuration template, from a table's columns."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml

import chariot
from chariot.cohort.inputs.config_template import generate_study_config
from chariot.cohort.inputs.table import read_table
from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.io.formats import open_source
from chariot.study.cohort import DataConfig, Predictor


def infer_column(table, name, **data):
    """Return the predictor declarations inferred for one column, and any reasons to omit it."""
    return infer_predictors(open_source(table, [name], "patients"), [name], DataConfig(**data))


@pytest.fixture
def patients():
    index = np.arange(240)
    return pd.DataFrame(
        {"patid": index, "time": 10 * index + 1, "event": index % 2, "age": 40 + index / 10}
    )


def test_parquet_period_column_is_inferred_as_category(patients, tmp_path, run_chariot):
    """Monthly pandas periods in a Parquet file become the levels of a categorical predictor.

    Writing the file registers the period type with Arrow, which could hide a failure to read it.
    The file is therefore read in a new process.
    """
    months = ["2001-01", "2001-02", "2001-03"]
    periods = pd.PeriodIndex(np.resize(months, len(patients)), freq="M")
    patients.assign(month=periods).to_parquet(file := tmp_path / "patients.parquet")
    process = run_chariot("init", tmp_path / "study", "--cohort", file)
    assert process.returncode == 0, process.stderr
    config = yaml.safe_load((tmp_path / "study/config/config.yaml").read_text())
    assert config["predictors"][-1] == {"name": "month", "type": "category", "levels": months}


def test_saved_frame_index_is_not_inferred_as_predictor(patients, tmp_path):
    patients.to_parquet(file := tmp_path / "patients.parquet", index=True)
    text, _ = generate_study_config(file, file.name, {})
    assert yaml.safe_load(text)["model"] == {"formula": "age"}


def test_column_with_reserved_name_is_omitted_and_reported(patients, tmp_path):
    """`exposure` is a column name that chariot uses internally, so it cannot be a predictor."""
    patients.assign(exposure=patients.age).to_csv(file := tmp_path / "patients.csv", index=False)
    text, notes = generate_study_config(file, file.name, {})
    assert "exposure" not in text
    assert "names: exposure." in notes[-1]


def test_high_cardinality_categorical_is_not_inferred_as_number(patients):
    """A categorical column of integers is omitted if it has too many levels (60 in 240 rows)."""
    centres = patients.assign(centre=pd.Categorical(patients.patid % 60))
    declarations, (reason,) = infer_column(centres, "centre")
    assert declarations == []
    assert re.match("centre .*60 levels.*240 rows", reason)


@pytest.mark.parametrize("level_count", [51, 100, 2000])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_a_category_of_many_levels_is_inferred(level_count, dtype):
    levels = [f"site {index:04}" for index in range(level_count)]
    declarations, _ = infer_column(pd.DataFrame({"site": levels * 10}, dtype=dtype), "site")
    assert declarations == [{"name": "site", "type": "category", "levels": levels}]


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ([f"site {index}" for index in range(2001)] * 10, "over 2,000 levels"),
        ([f"P{index}" for index in range(30)], "30 levels.*30 rows"),
        ([f"{index} mmHg" for index in range(100, 160)] * 20, "numbers as text"),
        ([*pd.date_range("2001-01-01", periods=60)] * 20, "dates"),
        (pd.to_timedelta([1, 2] * 20, unit="D"), "durations"),
        (pd.Categorical(pd.to_timedelta([1, 2] * 20, unit="D")), "durations"),
        ([[1], [2, 3]] * 20, "a list"),
        ([None] * 20, "empty"),
    ],
)
def test_rejected_column_reports_specific_reason(values, pattern):
    declarations, (message,) = infer_column(pd.DataFrame({"x": values}), "x")
    assert declarations == []
    assert re.match(f"x .*{pattern}", message), message


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_model_is_developed_with_51_levels(is_declared):
    """A predictor with many levels is fitted, whether its type is declared or inferred."""
    rng = np.random.default_rng(0)
    levels = [f"site {index}" for index in range(51)]
    rows = pd.DataFrame({"site": pd.Categorical(levels * 100, levels)}).assign(
        time=rng.integers(1, 5000, 5100), event=rng.integers(0, 2, 5100)
    )
    predictors = [{"name": "site", "type": "category", "levels": levels}]
    results = chariot.develop(rows, "site", **({"predictors": predictors} if is_declared else {}))
    assert list(results.coefficients.term) == [f"site{level}" for level in levels[1:]]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        # Parquet keeps the order of text levels. It loses the order of integer levels, so those are
        # sorted with the most frequent first.
        pytest.param(["never", "ex", "current"], ["never", "ex", "current"], id="text in order"),
        pytest.param([1, 2, 3], ["3", "2", "1"], id="integers by frequency"),
    ],
)
def test_parquet_categorical_is_inferred_as_category(tmp_path, levels, expected):
    values = pd.Categorical.from_codes([2, 2, 2, 1, 1, 0] * 5, levels)
    pd.DataFrame({"x": values}).to_parquet(file := tmp_path / "x.parquet")
    declarations, _ = infer_column(file, "x")
    assert declarations == [{"name": "x", "type": "category", "levels": expected}]


def test_missing_codes_are_excluded_from_inferred_levels():
    frame = pd.DataFrame({"x": pd.Categorical(["", "a", "b", "Unknown"] * 9)})
    (declaration,), _ = infer_column(frame, "x", missing=["unknown"])
    assert declaration["levels"] == ["a", "b"]


def test_levels_are_unicode_normalized():
    """ "Orléans" is one level, whether é is one code point or e plus a combining accent."""
    frame = pd.DataFrame({"town": ["Orl\u00e9ans", "Orl\u00e9ans", "Orle\u0301ans", "Ely"] * 5})
    (declaration,), _ = infer_column(frame, "town")
    assert declaration["levels"] == ["Orl\u00e9ans", "Ely"]
    towns = read_table(frame, [Predictor(**declaration)]).values.town
    assert list(towns.cat.codes) == [0, 0, 0, 1] * 5


def test_a_template_keeps_ambiguous_numbers_and_omits_constants(patients, tmp_path):
    """The generated configuration keeps `platelets`, although "1,001" could be 1.001 or 1001.

    It omits `remarks`, which has the same value in every row.
    """
    frame = patients.assign(platelets=[f"1,{index:03}" for index in range(240)], remarks="checked")
    frame.to_csv(file := tmp_path / "patients.csv", index=False)
    text, notes = generate_study_config(file, file.name, {})
    assert yaml.safe_load(text)["model"] == {"formula": "age + platelets"}
    assert re.fullmatch(r"Left out: remarks .*one level\.", notes[-1])


def test_template_rejects_times_with_ambiguous_separators(patients, tmp_path):
    """A follow-up time written as "1,001" could mean 1001 or, with a decimal comma, 1.001."""
    frame = patients.assign(time=patients.time.map("{:,}".format))
    frame.to_csv(file := tmp_path / "patients.csv", index=False)
    with pytest.raises(chariot.InputError, match=r"column time: .*thousands"):
        generate_study_config(file, file.name, {})


@pytest.mark.parametrize(
    ("name", "first_value", "is_date"),
    [
        ("seen", 40_183, True),  # Excel's serial number for 5 January 2010
        ("seen", 40_183.5, True),
        ("DOB", 15_000, True),
        ("entry_date", 20_100_105, True),
        ("age_days", 20_000, False),  # as a serial number, this would be in 1954
        ("candidate_score", 10, False),  # the name contains "date", but the values are too small
    ],
)
def test_a_template_omits_serial_dates(patients, tmp_path, name, first_value, is_date):
    """The generated configuration omits a numeric column that looks like dates, with a note.

    Excel serial numbers from 1980 to 2050 look like dates. If the column's name suggests a date, so
    does any number over 366.
    """
    values = (first_value + patients.patid).mask(patients.patid == 3)  # one value is missing
    frame = patients.assign(**{name: values})
    frame.to_csv(file := tmp_path / "patients.csv", index=False)
    text, notes = generate_study_config(file, file.name, {})
    assert yaml.safe_load(text)["model"] == {"formula": "age" if is_date else f"age + {name}"}
    assert bool(re.search(f"{name} .*dates.*serial", notes[-1])) == is_date
