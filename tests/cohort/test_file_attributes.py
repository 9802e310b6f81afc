"""Reading metadata other than value labels from Stata, SPSS, SAS, Excel and Parquet files."""

import re
import uuid
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from chariot.cohort.inputs.preparation import validate_cohort
from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.errors import InputError
from chariot.io.formats import open_source
from chariot.study.cohort import DataConfig
from chariot.study.loading import load_study


@pytest.fixture
def write_file(tmp_path, expected_cohort):
    """Return a function that writes the cohort, with `columns` assigned, through pyreadstat."""

    def write_cohort(suffix, columns=(), **options):
        path = tmp_path / f"cohort.{suffix}"
        writer = getattr(pyreadstat, f"write_{'xport' if suffix == 'xpt' else suffix}")
        writer(expected_cohort.assign(**dict(columns)), path, **options)
        return path

    return write_cohort


def replace_bytes(path, old, new):
    """Edit the file in place, to insert bytes that its writer would refuse, and return `path`."""
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize("suffix", ["xpt", "dta"])
def test_latin1_text_is_accepted(write_file, read_cohort, expected_cohort, suffix):
    """The placeholder QQ is replaced in the file by the Latin-1 bytes of "µg", invalid in UTF-8."""
    columns = {"site": ["Zoë", "Orléans"] * 30, "note": "5 QQ"}
    path = write_file(suffix, columns, column_labels={"sbp": "Level (QQ)"})
    site = {"site": {"type": "category", "levels": ["Zoë", "Orléans"]}}
    result = read_cohort(replace_bytes(path, b"QQ", b"\xb5g"), site)
    assert_array_equal(result.sbp, expected_cohort.sbp)
    assert list(result.site) == columns["site"]


def test_an_old_stata_file_is_read_as_windows_1252(read_cohort, expected_cohort, tmp_path):
    """Stata's format 114 predates its use of UTF-8, so accented letters are single bytes."""
    frame = expected_cohort.assign(site=pd.Categorical(["Zoë", "Orléans"] * 30))
    frame.to_stata(path := tmp_path / "cohort.dta", version=114)
    result = read_cohort(path, {"site": {"type": "category", "levels": ["Zoë", "Orléans"]}})
    assert list(result.site) == list(frame.site)


@pytest.mark.parametrize("long_strings", [[], ["größe"]])
def test_stata_keeps_unicode_names_and_text(read_cohort, expected_cohort, tmp_path, long_strings):
    """Stata's format 118 is UTF-8. `long_strings` are the columns stored in its strL text type."""
    frame = expected_cohort.assign(größe=["très grand", "大"] * 30)
    frame.to_stata(path := tmp_path / "cohort.dta", version=118, convert_strl=long_strings)
    result = read_cohort(path, {"größe": {"type": "category", "levels": ["très grand", "大"]}})
    assert list(result.größe) == list(frame.größe)


def test_labelled_text_codes_keep_leading_zeros(write_file, read_cohort):
    labels = {"site": {"01": "North"}}
    path = write_file("sav", {"site": ["01", "02"] * 30}, variable_value_labels=labels)
    result = read_cohort(path, {"site": {"type": "category", "levels": ["North", "02"]}})
    assert list(result.site) == ["North", "02"] * 30


def test_text_invalid_in_declared_encoding_raises_input_error(write_file, read_cohort):
    """The file declares UTF-8, but the placeholder QQ is replaced by Latin-1 bytes for "µg"."""
    path = write_file("sav", column_labels={"sbp": "Level (QQ)"})
    with pytest.raises(InputError, match=r"cohort\.sav: .*encoding"):
        read_cohort(replace_bytes(path, b"QQ", b"\xb5g"))


@pytest.mark.parametrize(
    ("suffix", "code", "options"),
    [
        ("sav", 0, {"missing_ranges": {"sbp": [0]}}),
        ("sav", 500, {"missing_ranges": {"sbp": [{"lo": 400, "hi": 600}]}}),
        ("dta", "a", {"missing_user_values": {"sbp": ["a"]}}),
    ],
)
def test_user_defined_missing_codes_are_read_as_missing(
    write_file, read_cohort, expected_cohort, suffix, code, options
):
    is_missing = expected_cohort.index < 12
    path = write_file(
        suffix, {"sbp": expected_cohort.sbp.astype(object).mask(is_missing, code)}, **options
    )
    assert_array_equal(read_cohort(path).sbp, expected_cohort.sbp.mask(is_missing))


@pytest.mark.parametrize(("suffix", "display_format"), [("sav", "DTIME20"), ("xpt", "TIME20.")])
def test_duration_format_is_converted_to_days(
    write_file, read_cohort, expected_cohort, suffix, display_format
):
    seconds = {"time": expected_cohort.time * 86_400.0}
    path = write_file(suffix, seconds, variable_format={"time": display_format})
    assert_array_equal(read_cohort(path).time, expected_cohort.time)


@pytest.mark.parametrize(
    ("suffix", "display_format", "stored_value"),
    # 1 January 2010: Stata and SAS count from 1960, and SPSS in seconds from 14 October 1582.
    [
        ("dta", "%td", 18_263),
        ("dta", "%tdDD/NN/CCYY", 18_263),
        ("dta", "%tc", 18_263 * 86_400_000),
        ("sav", "ADATE10", 13_481_683_200),
        ("sav", "MOYR8", 13_481_683_200),
        ("xpt", "MONYY7.", 18_263),
        ("xpt", "DATETIME20.", 18_263 * 86_400),
    ],
)
def test_date_formatted_column_is_read_as_date_not_number(
    write_file, read_cohort, suffix, display_format, stored_value
):
    """The column `seen` is read as a date, so it cannot serve as the numeric predictor sbp."""
    path = write_file(
        suffix, {"seen": float(stored_value)}, variable_format={"seen": display_format}
    )
    assert pd.Timestamp(read_cohort(path).seen[0]).date() == date(2010, 1, 1)
    with pytest.raises(InputError, match=r"column sbp: .*not a number"):
        read_cohort(path, columns={"sbp": "seen"})


def test_stata_month_format_is_rejected_as_time(write_file, read_cohort):
    with pytest.raises(InputError, match=r"column time .*dates"):
        read_cohort(write_file("dta", variable_format={"time": "%tm"}))


def test_time_unit_in_variable_label_must_match_config(write_file, read_cohort, expected_cohort):
    labels = {"time": "Follow-up (months)"}
    path = write_file("dta", {"time": expected_cohort.time / 30.4375}, column_labels=labels)
    assert_array_equal(read_cohort(path, time_unit="months").time, expected_cohort.time)
    with pytest.raises(InputError, match=r"months.*data\.time_unit is days"):
        read_cohort(path)


@pytest.mark.parametrize("label", ["Days to death (5 years)", "Time in days", "Follow-up"])
def test_variable_labels_without_conflicting_unit_are_ignored(
    write_file, read_cohort, expected_cohort, label
):
    """These labels on `time` do not contradict the default unit, days."""
    path = write_file("dta", column_labels={"time": label})
    assert_array_equal(read_cohort(path).time, expected_cohort.time)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("sav", {"variable_measure": {"region": "nominal", "sbp": "nominal"}}),
        ("xpt", {"variable_format": {"region": "REGIONF.", "sbp": "SBPBAND."}}),
    ],
)
def test_nominal_column_with_few_codes_is_inferred_as_category(write_file, suffix, options):
    """Both columns are marked as categorical, but sbp has too many distinct values to be one."""
    names = ["region", "sbp"]
    path = write_file(suffix, {"region": [1, 2, 2, 3] * 15}, **options)
    source = open_source(path, column_names=names, name="")
    (region, sbp), _ = infer_predictors(source, names, DataConfig())
    # The most frequent level, 2, comes first and is the reference.
    assert (region["levels"], sbp["type"]) == (["2", "1", "3"], "number")


def test_ignored_file_attributes_are_logged(write_file, read_cohort, caplog):
    """Custom SAS formats and SPSS case weights are ignored, with a log message.

    Files with neither, or with only standard numeric formats, log nothing.
    """
    read_cohort(write_file("sav"))
    read_cohort(write_file("xpt", variable_format={"sbp": "BEST12.", "time": "8.2"}))
    assert not caplog.text
    read_cohort(write_file("xpt", variable_format={"event": "STATUS."}))
    assert "SAS format STATUS" in caplog.text
    content = bytearray((path := write_file("sav")).read_bytes())
    content[76] = 4  # byte 76 of an SPSS header is the index of the weight variable
    path.write_bytes(content)
    read_cohort(path)
    assert "WEIGHT BY" in caplog.text


def test_a_transport_file_with_several_data_sets_is_rejected(write_file, read_cohort):
    content = (path := write_file("xpt", file_format_version=5)).read_bytes()
    path.write_bytes(content + content[240:])  # repeat all but the 240-byte library header
    with pytest.raises(InputError, match="several data sets"):
        read_cohort(path)


def test_a_missing_code_matches_in_single_precision(read_cohort, expected_cohort):
    """The declared code 999.9 must match its float32 value, which differs by rounding."""
    is_missing = expected_cohort.index < 12
    frame = expected_cohort.assign(
        sbp=expected_cohort.sbp.astype("float32").mask(is_missing, np.float32(999.9))
    )
    assert_array_equal(
        read_cohort(frame, missing=[999.9]).sbp, expected_cohort.sbp.mask(is_missing)
    )
    with pytest.raises(InputError, match=r"column sbp .*data\.missing"):
        read_cohort(frame)


@pytest.fixture
def write_workbook(tmp_path, expected_cohort):
    """Return a function that writes the cohort to Excel and applies `edit_sheet` to the sheet."""

    def write_edited_workbook(edit_sheet):
        expected_cohort.to_excel(path := tmp_path / "cohort.xlsx", index=False)
        workbook = openpyxl.load_workbook(path)
        edit_sheet(workbook.active)
        workbook.save(path)
        return path

    return write_edited_workbook


def test_excel_error_cell_raises_unless_declared_missing(write_workbook, read_cohort):
    """Cell (3, 4) is the second patient's sbp. #N/A is missing without being declared."""
    path = write_workbook(lambda sheet: sheet.cell(3, 4, "#DIV/0!"))
    with pytest.raises(InputError, match=r"row 3, column sbp: .*not a number"):
        read_cohort(path)
    assert np.isnan(read_cohort(path, missing=["#DIV/0!"]).sbp[1])
    assert np.isnan(read_cohort(write_workbook(lambda sheet: sheet.cell(3, 4, "#N/A"))).sbp[1])


def test_excel_merged_cell_value_fills_all_its_rows(write_workbook, read_cohort, expected_cohort):
    """D2:D4 holds the first three patients' sbp; merging keeps only the first value."""
    result = read_cohort(write_workbook(lambda sheet: sheet.merge_cells("D2:D4")))
    assert list(result.sbp[:4]) == [*[expected_cohort.sbp[0]] * 3, expected_cohort.sbp[3]]


def test_arrow_logical_types_are_converted(read_cohort, expected_cohort, tmp_path):
    """UUID, duration, boolean, decimal and float16 columns are read. A list column is not.

    The list column causes an error only when it is mapped to the predictor sbp.
    """
    ids = [uuid.UUID(int=index) for index in range(60)]
    columns = {
        "patid": pa.array([value.bytes for value in ids], pa.uuid()),
        "time": pa.array(expected_cohort.time * 86_400_000, pa.duration("ms")),
        "event": pa.ExtensionArray.from_storage(
            pa.bool8(), pa.array(expected_cohort.event, pa.int8())
        ),
        "sbp": pa.array(expected_cohort.sbp).cast(pa.decimal128(22, 3)),
        "diabetes": pa.array(expected_cohort.diabetes.astype("float16")),
        "unused": pa.array([[1, 2]] * 60),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "cohort.parquet")
    result = read_cohort(path)
    assert list(result.patid) == list(map(str, ids))
    assert_array_equal(result[expected_cohort.columns[1:]], expected_cohort.iloc[:, 1:])
    with pytest.raises(InputError, match=r"column sbp .*a list"):
        read_cohort(path, columns={"sbp": "unused"})


@pytest.mark.parametrize(
    "dtype", ["m8[s]", "category", object, pd.ArrowDtype(pa.duration("ms"))], ids=str
)
def test_timedeltas_are_accepted_as_times_and_rejected_as_predictors(
    read_cohort, expected_cohort, dtype
):
    durations = pd.to_timedelta(expected_cohort.time, unit="D").astype(dtype)
    assert_array_equal(
        read_cohort(expected_cohort.assign(time=durations)).time, expected_cohort.time
    )
    with pytest.raises(InputError, match=r"column sbp .*durations"):
        read_cohort(expected_cohort.assign(sbp=durations))


@pytest.mark.parametrize("dtype", ["category", "Sparse[int]", "Int64", "float32", "string"])
def test_pandas_dtypes_are_read_by_value(read_cohort, expected_cohort, dtype):
    result = read_cohort(expected_cohort.astype(dtype))
    assert_array_equal(result[expected_cohort.columns[1:]], expected_cohort.iloc[:, 1:])


def test_visit_error_message_omits_level_names(expected_cohort):
    """The error for the undeclared level "clerk" gives only the number of valid levels.

    Naming the valid levels could disclose patient data, such as a rare job.
    """
    job = {"name": "job", "type": "category", "levels": ["nurse", "archbishop"]}
    study = load_study(
        {"data": {"patients": "x"}, "predictors": [job], "model": {"formula": "job"}}
    )
    visits = expected_cohort[["patid"]].assign(day=10, job="clerk")
    patients, exposure_changes = expected_cohort.assign(job="nurse"), None
    errors, _ = validate_cohort((patients, exposure_changes, visits), study, sample_only=True)
    (message,) = errors
    assert re.search("column job: .*2 levels", message)


def test_empty_visits_file_is_logged(expected_cohort, tmp_path, caplog):
    sbp = {"name": "sbp", "type": "number"}
    study = load_study(
        {"data": {"patients": "x"}, "predictors": [sbp], "model": {"formula": "sbp"}}
    )
    (visits := tmp_path / "visits.csv").write_text("patid,day,sbp\n")
    exposure_changes = None
    tables = (expected_cohort, exposure_changes, visits)
    errors, _ = validate_cohort(tables, study, sample_only=True)
    assert errors == []
    (message,) = caplog.messages
    assert message.startswith(f"{visits}: ")
    assert "no rows" in message
