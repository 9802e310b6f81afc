"""Reading tables in various CSV dialects and other formats, and writing CSV."""

import csv
import gzip
import io
import os
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.cohort.inputs.table import read_table
from chariot.errors import InputError
from chariot.io.csv_writer import write_csv
from chariot.study.cohort import SEX, Predictor

COLUMNS = [
    SEX,
    Predictor(name="nonhdl", type="number", unit="mmol/L", range=(0.4, 20.7)),
    Predictor(name="smoking", type="category", levels=("never", "ex", "current")),
    Predictor(name="af", type="flag"),
]
VALID_CSV = "patid,sex,nonhdl,smoking,af\n007,female,4.5,ex,1\n1e3,male,3.125,never,0\n"
NUMERIC_COLUMNS = [Predictor(name="x", type="number")]


@pytest.fixture
def read_csv_content(tmp_path):
    """Return a function that writes text or bytes to a CSV file and calls `read_table` on it."""

    def read_content(content, columns=COLUMNS, **options):
        path = tmp_path / "people.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, columns, **options)

    return read_content


def assert_expected_table(table):
    """Assert that `table` has the two rows of VALID_CSV."""
    assert table.ids.tolist() == ["007", "1e3"]
    assert table.values.to_numpy().tolist() == [
        ["female", 4.5, "ex", 1],
        ["male", 3.125, "never", 0],
    ]
    assert list(table.values.smoking.cat.categories) == ["never", "ex", "current"]


CSV_VARIANTS = {
    "clean": VALID_CSV,
    "decimal commas": VALID_CSV.replace(",", ";").replace(".", ","),
    "semicolons with points": VALID_CSV.replace(",", ";"),
    "tabs": VALID_CSV.replace(",", "\t"),
    "quoted decimal commas": VALID_CSV.replace("4.5", '"4,5"').replace("3.125", '"3,125"'),
    "byte order mark": "\ufeff" + VALID_CSV.replace("patid", '"patid"'),
    "CRLF line endings": VALID_CSV.replace("\n", "\r\n"),
    "CR line endings": VALID_CSV.replace("\n", "\r"),
    "no final newline": VALID_CSV.rstrip(),
    "title": "Clinic list, by sex\n\nsep=,\n" + VALID_CSV,
    "empty rows": VALID_CSV.replace("\n", "\n\n,,,,\n  \n,,\n , , , , \n"),
    "header spellings": VALID_CSV.replace("nonhdl", "Non-HDL").replace("patid,sex", "Pat ID,SEX"),
    "level synonyms": VALID_CSV.replace("female", "F")
    .replace("ex,1", "Ex-smoker,Present")
    .replace(",0", ",No"),
    "spaces": VALID_CSV.replace(",", " ,\u00a0"),
    "flags as decimals": VALID_CSV.replace(",1\n", ",1.0\n"),
    "unnamed columns": VALID_CSV.replace("\n", ",,\n"),
    "multiline quoted cell": VALID_CSV.replace("af\n", "af,note\n")
    .replace("1\n", '1,"a,\nb"\n')
    .replace("0\n", "0,\n"),
    "unused Latin-1": VALID_CSV.replace("\n", ",é\n").encode("latin-1"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_dialect_variants_give_equal_tables(read_csv_content, variant):
    assert_expected_table(read_csv_content(CSV_VARIANTS[variant]))


@pytest.fixture
def valid_frame():
    return pd.read_csv(io.StringIO(VALID_CSV), dtype={"patid": str})


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda frame: frame, id="default dtypes"),
        pytest.param(lambda frame: frame.convert_dtypes(), id="nullable dtypes"),
        pytest.param(
            lambda frame: frame.assign(af=["yes", 0], nonhdl=[4.5, "3.125"]), id="mixed types"
        ),
    ],
)
def test_data_frame_gives_same_table_as_csv(valid_frame, convert):
    assert_expected_table(read_table(convert(valid_frame), COLUMNS))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(
            lambda frame: frame.astype({"sex": "category", "af": bool}), id="category and bool"
        ),
        pytest.param(
            lambda frame: frame.assign(nonhdl=[Decimal("4.5"), Decimal("3.125")]), id="decimal"
        ),
    ],
)
def test_parquet_gives_same_table_as_csv(valid_frame, tmp_path, convert):
    convert(valid_frame).to_parquet(path := tmp_path / "people.parquet")
    assert_expected_table(read_table(path, COLUMNS))


def test_gzipped_csv_is_read(tmp_path):
    (path := tmp_path / "people.csv.gz").write_bytes(gzip.compress(VALID_CSV.encode()))
    assert_expected_table(read_table(path, COLUMNS))


def test_csv_is_read_from_pipe():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, VALID_CSV.encode())
    os.close(write_fd)
    assert_expected_table(read_table(f"/dev/fd/{read_fd}", COLUMNS))
    os.close(read_fd)


# Each case is the file's content and a pattern for its error.
INVALID_CSV_FILES = {
    "misspelled header": (VALID_CSV.replace("smoking", "smokng"), "smoking is missing.*'smokng'"),
    "duplicate header": (VALID_CSV.replace("patid", "Sex"), "more than one .*sex"),
    "no header": (VALID_CSV.split("\n", 1)[1], "no header"),
    "header only": (VALID_CSV.split("\n")[0], "no rows"),
    "blank lines only": ("\n\n", "file is empty"),
    "empty cell": (VALID_CSV.replace("4.5", ""), "row 2, column nonhdl: .*empty"),
    "NA": (VALID_CSV.replace("4.5", "NA"), "row 2, column nonhdl: .*empty"),
    "infinity": (VALID_CSV.replace("4.5", "inf"), "row 2, column nonhdl: 'inf' .*not a number"),
    "detection limit": (VALID_CSV.replace("4.5", "<5"), "'<5' .*not a number"),
    "wrong unit": (VALID_CSV.replace("4.5", "174"), "'174' .*0.4 to 20.7 mmol/L.*mg/dL"),
    "out of range in any unit": (VALID_CSV.replace("4.5", "-1"), "'-1' .*0.4 to 20.7 mmol/L$"),
    "unquoted decimal comma": (VALID_CSV.replace("4.5", "4,5"), "row 2 .*6 cells.*header.* 5"),
    "numeric sex": (VALID_CSV.replace("female", "1"), "column sex: '1' .*female, male"),
    "unknown level": (VALID_CSV.replace("ex,1", "no,1"), "column smoking: 'no' .*not one of"),
    "binary value 2": (VALID_CSV.replace("ex,1", "ex,2"), "column af: '2' .*1 or 0"),
    "binary value -1": (VALID_CSV.replace("ex,1", "ex,-1"), "column af: '-1' .*1 or 0"),
    "row number counts skipped lines": (
        "Title\n" + VALID_CSV.replace("\n1e3,male", "\n\n \n1e3,x"),
        "row 6, column sex",
    ),
    "unclosed quote": (
        VALID_CSV.replace("\n", ",x\n").replace("1,x", '1,"x'),
        "row 2 .*quote open",
    ),
    "UTF-16": (VALID_CSV.encode("utf-16"), "not UTF-8"),
    "Latin-1 id": (VALID_CSV.replace("007", "é").encode("latin-1"), "column patid .*UTF-8"),
    "truncated Parquet": (b"PAR1 and no more", "Parquet"),
    "long header": ("x" * 2_000_000, "row 1 .*too long"),
    "long row": (VALID_CSV + "x" * 20_000_000, r"row is over [\d,]+ bytes"),
    "too many columns": ("sex" + ",x" * 6000, "5,000 columns"),
}


@pytest.mark.parametrize(("content", "pattern"), INVALID_CSV_FILES.values(), ids=INVALID_CSV_FILES)
def test_invalid_csv_raises_specific_error(read_csv_content, content, pattern):
    with pytest.raises(InputError, match=pattern):
        read_csv_content(content)


def test_cell_errors_are_aggregated_in_one_short_message(read_csv_content):
    """1,000 rows each have an invalid sex and an empty nonhdl, which is 2 problems, not 2,000."""
    with pytest.raises(InputError, match=r"(?s)2 problems.*1,000 rows") as error:
        read_csv_content(VALID_CSV + "1,x,,ex,1\n" * 1000)
    assert len(str(error.value).splitlines()) == 3  # a heading, then sex and nonhdl


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        # In a comma-separated file, a point is a decimal mark.
        ("x,y\n1.234,0\n", [1.234]),
        # The second value shows which decimal mark the file uses.
        ("x;y\n1,234;0\n2,5;0\n", [1.234, 2.5]),
        ("x;y\n1.234;0\n2.5;0\n", [1.234, 2.5]),
        # A space, including the narrow no-break space U+202F, separates thousands.
        ("x;y\n6 438;0\n1\u202f000,5;0\n", [6438, 1000.5]),
        # A thousands separator cannot follow a leading 0.
        ("x;y\n0,234;0\n", [0.234]),
    ],
)
def test_unambiguous_decimal_and_thousands_separators_are_parsed(
    read_csv_content, content, expected
):
    assert read_csv_content(content, NUMERIC_COLUMNS).values.x.tolist() == expected


@pytest.mark.parametrize(
    "content", ['x,y\n"1,234",0\n', "x;y\n1.234;0\n2,5;0\n", "x\ty\n1,234\t0\n"]
)
def test_ambiguous_thousands_separators_are_rejected(read_csv_content, content):
    """Each file has a value, such as 1,234, whose separator may mark decimals or thousands."""
    with pytest.raises(InputError, match=r"row 2, column x: .* thousands"):
        read_csv_content(content, NUMERIC_COLUMNS)


def test_similar_levels_remain_distinct():
    """`read_table` tolerates variant spellings of a level, but must not merge declared levels.

    These levels differ only in punctuation or spacing, look like a missing value ("NA"), or are
    normally synonyms ("smoker" and "current").
    """
    levels = ("<5", ">5", "1-2", "12", "-1", "1", "a b", "ab", "NA", "smoker", "current")
    column = Predictor(name="x", type="category", levels=levels)
    assert tuple(read_table(pd.DataFrame({"x": levels}), [column]).values.x) == levels


def test_optional_and_empty_columns_are_accepted(read_csv_content):
    """An `optional` column may be absent, and a `nullable` column may have empty cells."""
    table = read_csv_content(
        "sex,nonhdl,af\nmale,,\n", optional={"smoking"}, nullable={"nonhdl", "af"}
    )
    assert table.ids is None
    assert table.values.isna().to_dict("list") == {"sex": [False], "nonhdl": [True], "af": [True]}


def test_sex_specific_column_is_zero_for_other_sex(read_csv_content):
    """`ed` (erectile dysfunction) is for men only, so it is required only if there are men."""
    columns = [Predictor(name="ed", type="flag", only="male"), SEX]
    assert read_csv_content("sex,ed\nF,\nF,1\nM,1\n", columns).values.ed.tolist() == [0, 0, 1]
    assert read_csv_content("sex\nF\n", columns).values.ed.tolist() == [0]
    with pytest.raises(InputError, match="column ed is missing"):
        read_csv_content("sex\nF\nM\n", columns)


def format_csv(frame):
    """Return the text that `write_csv` writes for `frame`."""
    stream = io.BytesIO()
    write_csv(frame, stream)
    return stream.getvalue().decode()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_numbers_round_trip_through_csv(tmp_path_factory, numbers):
    path = tmp_path_factory.mktemp("numbers") / "x.csv"
    path.write_text(format_csv(pd.DataFrame({"x": numbers})))
    assert read_table(path, NUMERIC_COLUMNS).values.x.tolist() == numbers


@given(st.text(' ab,;"\n\r\té=@', max_size=8))
def test_text_round_trips_through_csv_without_formula_injection(text):
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    # `text` is both the name and the only value of the first column.
    csv_text = format_csv(pd.DataFrame({text: [text], "n": 1}))
    header, value = (row[0] for row in csv.reader(io.StringIO(csv_text, newline="")))
    assert header == value
    assert value in (text, "'" + text)
    assert not value.lstrip().startswith(("=", "@"))


def test_csv_writer_escapes_formulas_but_not_negative_numbers():
    """A spreadsheet would run "-5+1" and "+x" as formulas, so they get a leading apostrophe."""
    frame = pd.DataFrame(
        {"id": ["007", "-5", "-5+1", "+x", None], "sbp=-10": [-1.5, 0, 1, 2, np.nan]}
    )
    assert format_csv(frame) == "id,sbp=-10\n007,-1.5\n-5,0\n'-5+1,1\n'+x,2\n,\n"
