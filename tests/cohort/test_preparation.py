"""Validation of the input tables (patients, treatment changes, visits), and saving as Parquet."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.cohort.inputs.preparation import prepare_cohort, validate_cohort
from chariot.cohort.prepared import TABLE_NAMES
from chariot.errors import InputError
from chariot.io import source
from chariot.study.cohort import Predictor
from chariot.study.loading import load_study

PATIENTS = """patid,sex,time,event,age,chol,smoking,af,impotence,time_mi,event_mi,town,ldl
id9,male,400,1,50,5.5,ex,1,1,400,1,Hull,3.5
id10,male,900,0,61,,never,0,0,900,0,York,
007,female,800,1,45,4.25,,,1,950,2,,2
id3,female,30,2,70,6,never,0,,30,2,Bath,4
"""
CHANGES = """patid,day,exposure,status
id9,100,statin,off
id9,0,statin,on
id10,5,smoking,current
id9,0,antihypertensive,on
id9,0,statin,on
"""
VISITS = """patid,day,chol,smoking,impotence
id9,365,5,ex,1
id10,730,,current,0
id10,365,4.5,,0
007,365,4,never,1
id3,365,4,never,0
"""


@pytest.fixture(scope="module")
def study():
    """Return the default study, stratified by sex, with the predictors of PATIENTS."""
    default_study = load_study({"data": {"patients": "unused.csv"}})
    predictors = (
        Predictor(name="age", type="number", range=(18, 65)),
        Predictor(name="chol", type="number", unit="mmol/L", range=(1, 20)),
        Predictor(name="smoking", type="category", levels=("never", "ex", "current")),
        Predictor(name="af", type="flag"),
        Predictor(name="impotence", type="flag", only="male"),
    )
    model = default_study.model.model_copy(update={"formula": "age + chol + smoking"})
    return default_study.model_copy(update={"predictors": predictors, "model": model})


def write_csv_tables(directory, patients=PATIENTS, changes=CHANGES, visits=VISITS):
    """Write the three tables' CSV text to `directory`, and return their paths."""
    paths = [directory / f"{name}.csv" for name in TABLE_NAMES]
    for path, text in zip(paths, (patients, changes, visits), strict=True):
        path.write_text(text)
    return paths


def prepare_and_read_tables(paths, study, directory):
    """Validate and convert the input tables, writing to `directory`, and read them back.

    The result maps each stratum, such as "male", to its [patients, changes, visits] tables.
    """
    prepare_cohort(paths, study, directory)
    return {
        group: [pd.read_parquet(directory / group / f"{name}.parquet") for name in TABLE_NAMES]
        for group in study.groups
    }


def build_frames():
    """Return PATIENTS, CHANGES and VISITS as data frames."""
    return [
        pd.read_csv(io.StringIO(text), dtype={"patid": str}) for text in (PATIENTS, CHANGES, VISITS)
    ]


def assert_cohorts_equal(actual, expected):
    """Assert that two results of `prepare_and_read_tables` are equal."""
    assert list(actual) == list(expected)
    for group in actual:
        for actual_table, expected_table in zip(actual[group], expected[group], strict=True):
            # An empty Parquet file does not store a categorical column's levels.
            pd.testing.assert_frame_equal(
                actual_table, expected_table, check_categorical=len(actual_table) > 0
            )


def prepare_frames(patients, changes, visits, study):
    """Run `prepare_and_read_tables` on data frames, in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        return prepare_and_read_tables([patients, changes, visits], study, Path(directory))


def test_prepared_tables_match_expected_values(tmp_path, study):
    """The module's example CSV tables are split by sex, typed and sorted.

    The expected values come from PATIENTS, CHANGES and VISITS. Patients are sorted by id as text.
    In the other tables, `row` replaces the id with the patient's position in that order.
    """
    result = prepare_and_read_tables(write_csv_tables(tmp_path), study, tmp_path / "out")
    men, changes, visits = result["male"]
    assert men.patid.tolist() == ["id10", "id9"]
    assert men.time.tolist() == [900, 400]
    assert men.dtypes[["time", "event", "age", "af", "time_mi", "event_mi"]].tolist() == [
        "int32",
        "int8",
        "float64",
        "int8",
        "int32",
        "int8",
    ]
    assert list(men.smoking.cat.categories) == ["never", "ex", "current"]
    assert list(men.sex.cat.categories) == ["female", "male"]
    assert men.town.tolist() == ["York", "Hull"]
    np.testing.assert_array_equal(men.ldl, [np.nan, 3.5])
    # Each change is [row, day, exposure, status]. The duplicated statin start appears once.
    assert changes.to_numpy().tolist() == [
        [0, 5, "smoking", "current"],
        [1, 0, "antihypertensive", "on"],
        [1, 0, "statin", "on"],
        [1, 100, "statin", "off"],
    ]
    assert visits[["day", "row"]].to_numpy().tolist() == [[365, 0], [365, 1], [730, 0]]
    np.testing.assert_array_equal(visits.chol, [4.5, 5, np.nan])

    women, changes, visits = result["female"]
    assert women.patid.tolist() == ["007", "id3"]
    assert women.impotence.tolist() == [0, 0]  # a male-only predictor is set to 0 for women
    np.testing.assert_array_equal(women.af, [np.nan, 0])
    assert list(changes) == ["row", "day", "exposure", "status"]
    assert changes.empty
    # The visit of id3 is dropped, because her follow-up ended on day 30.
    assert visits[["row", "impotence"]].to_numpy().tolist() == [[0, 0]]


def test_frame_parquet_and_csv_inputs_give_equal_cohorts(tmp_path, study):
    from_csv = prepare_and_read_tables(write_csv_tables(tmp_path), study, tmp_path / "csv")
    paths = [tmp_path / f"{name}.parquet" for name in TABLE_NAMES]
    for path, frame in zip(paths, build_frames(), strict=True):
        frame.to_parquet(path)
    assert_cohorts_equal(prepare_and_read_tables(paths, study, tmp_path / "parquet"), from_csv)
    assert_cohorts_equal(prepare_frames(*build_frames(), study), from_csv)


def test_european_csv_format_gives_equal_cohort(tmp_path, study):
    def to_european_format(text):
        """Use semicolons and decimal commas, and imitate an untidy spreadsheet export.

        That adds a byte order mark, a title, upper-case headers, "F" for female and an empty row.
        """
        header, rows = text.replace(",", ";").replace(".", ",").split("\n", 1)
        return f"\ufeffExport\n\n{header.upper()}\n{rows.replace('female', ' F ')}\n;;;\n"

    expected = prepare_and_read_tables(write_csv_tables(tmp_path), study, tmp_path / "clean")
    paths = write_csv_tables(tmp_path, *map(to_european_format, (PATIENTS, CHANGES, VISITS)))
    assert_cohorts_equal(prepare_and_read_tables(paths, study, tmp_path / "european"), expected)


def test_numeric_and_text_ids_are_joined(study):
    """Ids stored as floats (1e15, 2.0) match the same ids stored as text in another table."""
    patients = build_frames()[0].assign(patid=[10.0**15, 2.0, 3.0, 4.0])
    changes = pd.DataFrame({"patid": ["2.0", "1" + "0" * 15], "day": [5, 6]})
    changes = changes.assign(exposure="Statins", status="Yes")
    # The first two patients are the men.
    men, changes, _ = prepare_frames(patients, changes, visits=None, study=study)["male"]
    assert men.patid.tolist() == ["1" + "0" * 15, "2"]
    # Each change is [patient's position in `men`, day, exposure, status], in standard spelling.
    assert changes.to_numpy().tolist() == [[0, 6, "statin", "on"], [1, 5, "statin", "on"]]


@given(seed=st.integers(0, 1000))
def test_preparation_is_invariant_to_row_order(study, seed):
    shuffled = [frame.sample(frac=1, random_state=seed) for frame in build_frames()]
    assert_cohorts_equal(prepare_frames(*shuffled, study), prepare_frames(*build_frames(), study))


def test_batched_preparation_matches_pandas_merge(tmp_path, study, monkeypatch):
    """Reading 70 rows at a time links visits to patients exactly as one pandas merge does."""
    monkeypatch.setattr(source, "BATCH_ROWS", 70)
    rng = np.random.default_rng(1)
    patients = build_frames()[0].sample(300, replace=True, random_state=1)
    patients = patients.assign(patid=rng.permutation(300), time=1000, age=50)
    visits = pd.DataFrame({"patid": rng.integers(0, 300, 900), "day": rng.integers(0, 200, 900)})
    visits = visits.drop_duplicates().assign(chol=lambda frame: rng.uniform(2, 9, len(frame)))
    patients.to_parquet(tmp_path / "p.parquet")
    visits.to_parquet(tmp_path / "v.parquet")
    result = prepare_and_read_tables(
        [tmp_path / "p.parquet", None, tmp_path / "v.parquet"], study, tmp_path
    )
    # The output sorts patients by id as text. A visit's `row` is its patient's position there.
    for sex, (group_patients, _, group_visits) in result.items():
        ids = sorted(patients.patid[patients.sex == sex].astype(str))
        assert group_patients.patid.tolist() == ids
        rows = pd.DataFrame({"patid": np.array(ids, int), "row": range(len(ids))})
        expected = visits.merge(rows).sort_values(["day", "row"])[["row", "day", "chol"]]
        np.testing.assert_array_equal(group_visits, expected)


def test_sex_column_is_optional_when_unused(study):
    # Do not stratify by sex, and drop the fifth predictor, which applies to men only.
    unstratified_study = study.model_copy(update={"by": (), "predictors": study.predictors[:4]})
    patients, changes, visits = prepare_frames(
        build_frames()[0].drop(columns="sex"), changes=None, visits=None, study=unstratified_study
    )["all"]
    # All four patients are kept. The omitted tables are created empty, with only their key columns.
    assert (len(patients), len(changes), list(visits)) == (4, 0, ["row", "day"])


@pytest.mark.parametrize(
    ("table", "old", "new", "pattern"),
    [
        # Each case replaces `old` with `new` in the text of one valid table.
        ("patients", ",age,", ",agee,", "column age is missing.*'agee'"),
        ("patients", "patid,", "person,", "column patid is missing"),
        ("patients", ",time,", ",days,", "column time is missing"),
        ("patients", ",sex,", ",group,", "column sex is missing"),
        ("patients", "id3,", "id9,", "row 5, column patid: .*repeated"),
        ("patients", "id3,", ",", "row 5, column patid: .*empty"),
        ("patients", "male,400", "male,0", "row 2, column time: .*0 or less"),
        ("patients", "male,400", "male,2015-01-01", "column time: .*not a number.*days since"),
        ("patients", "male,400", "male,20150101", "column time: .*120 years"),
        ("patients", "male,400", "male,", "column time: .*empty"),
        ("patients", "male,400,1", "male,400,3", "column event: .*0, 1, 2"),
        ("patients", "male,400,1", "male,400,0", "no events .*sex is male"),
        ("patients", ",male,", ",female,", "no patients .*sex is male"),
        ("patients", "id9,male", "id9,", "row 2, column sex: .*empty"),
        ("patients", ",ex,", ",pipe,", "column smoking: .*never, ex, current"),
        ("patients", "5.5", "", "column chol .*always empty .*sex is male"),
        ("patients", "950,2", "0,2", "row 4, column time_mi"),
        ("patients", "York,", "York", "row 3 .*12 cells.*13"),
        pytest.param("patients", PATIENTS, "", "file is empty", id="empty file"),
        pytest.param("patients", PATIENTS.split("\n", 1)[1], "", "no rows", id="header only"),
        ("changes", "id10", "id11", "row 4, column patid: .*not among"),
        ("changes", "100", "-1", "column day: .*negative"),
        ("changes", "100", "0", "row 2, column status: .*contradicts"),
        ("changes", "100,statin", "100,aspirin", "column exposure: .*not one of"),
        ("changes", "current", "on", "row 4, column status: .*invalid.*exposure"),
        ("changes", ",status", ",state", "column status is missing"),
        ("visits", "007", "7", "row 5, column patid: .*not among"),
        ("visits", "730", "365", "row 4, column day: .*repeated"),
        ("visits", ",4", ",140", "most of column chol .*1 to 20 mmol/L.*mg/dL"),
    ],
)
def test_invalid_table_raises_without_exposing_patient_values(
    tmp_path, study, table, old, new, pattern
):
    """The error matches `pattern` and quotes no patient's id or town, and no file is written.

    Validation alone, without writing, reports the same errors.
    """
    texts = {"patients": PATIENTS, "changes": CHANGES, "visits": VISITS}
    paths = write_csv_tables(tmp_path, **{table: texts[table].replace(old, new)})
    with pytest.raises(InputError, match=pattern) as error:
        prepare_cohort(paths, study, tmp_path / "out")
    assert not any(
        patient_value in str(error.value) for patient_value in ("id9", "id1", "id3", "York")
    )
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    errors, _ = validate_cohort(paths, study, sample_only=True)
    assert errors
    assert all(error_message in str(error.value) for error_message in errors)


def test_all_table_errors_are_reported_together(tmp_path, study):
    """The errors are a missing column, a zero time, an unknown id and a missing visits file."""
    patients = PATIENTS.replace(",af,", ",x,").replace("male,400", "male,0")
    paths = write_csv_tables(tmp_path, patients, CHANGES.replace("id10", "nobody"))
    with pytest.raises(InputError, match="4 problems"):
        prepare_cohort((*paths[:2], tmp_path / "absent.csv"), study, tmp_path / "out")


def test_sampled_check_reports_no_false_errors(tmp_path, study, monkeypatch):
    """Checking only the first rows of valid tables must not report what later rows supply."""
    # The sample is then one row, so it has no women and lacks the first visit's patient.
    monkeypatch.setattr(source, "BATCH_ROWS", 1)
    paths = [tmp_path / f"{name}.parquet" for name in TABLE_NAMES]
    for path, frame in zip(paths, build_frames(), strict=True):
        (frame[::-1] if path.stem == "visits" else frame).to_parquet(path)
    errors, cohorts = validate_cohort(paths, study, sample_only=True)
    assert errors == []
    assert cohorts == {}  # none is returned if the sample omits any patient
