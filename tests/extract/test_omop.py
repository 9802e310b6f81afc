"""Tests of reading an export (files of tables in the OMOP common data model) into a cohort."""

import json
import re
import shutil
from zipfile import ZipFile

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from extract.omop_builder import (
    DIAGNOSIS,
    OUTCOME,
    TEST,
    OmopPerson,
    build_omop_study,
    build_person_ids,
    extract_omop_people,
    run_omop_extraction,
    write_export,
)

from chariot.errors import InputError
from chariot.extract.check import validate_records
from chariot.extract.sources.omop.cell_parsing import CellFormat, parse_cells

# OMOP concept ids of units.
NO_UNIT = 0
MMOL_PER_L = 8753
MG_PER_DL = 8840
KILOGRAM = 9529

PEOPLE = {
    "a": OmopPerson([(OUTCOME, 40)], [(TEST, -1, 5.5, MMOL_PER_L)]),
    "b": OmopPerson([(DIAGNOSIS, 3)], birth_date=(1950, None, None), death=(900, 0)),
}
LATEST_VALUE = {"name": "level", "kind": "latest_value", "codelist": "test"}
CHOLESTEROL = LATEST_VALUE | {"unit": "mmol/L", "molar_mass": 386.65, "valid_range": [1, 20]}


def make_rewrite_action(write):
    """Return a function that replaces each CSV file of an export by `write(rows, path)`."""

    def rewrite_tables(directory):
        for path in sorted(directory.glob("*.csv")):
            rows = pd.read_csv(path, dtype=str)
            path.unlink()
            write(rows, path)

    return rewrite_tables


def write_parquet_parts(rows, path):
    """Write `rows` as Spark would, in a directory of two Parquet files, with dates at 23:00."""
    (directory := path.with_suffix("")).mkdir()
    (directory / "_SUCCESS").touch()
    timestamp_columns = {
        name: pd.to_datetime(rows[name]) + pd.Timedelta("23h") for name in rows if "date" in name
    }
    for part_index in range(2):
        rows.assign(**timestamp_columns)[part_index::2].to_parquet(
            directory / f"part-{part_index}.snappy.parquet"
        )


def convert_to_duckdb(directory):
    """Copy the CSV tables in `directory` to a DuckDB database, and return its path."""
    with duckdb.connect(directory / "cdm.db") as database:
        database.execute("CREATE SCHEMA site")
        for path in directory.glob("*.csv"):
            database.execute(f"CREATE TABLE site.{path.stem.upper()} AS FROM '{path}'")
    return directory / "cdm.db"


def convert_to_zip(directory):
    """Copy the CSV tables in `directory` to a zip archive, and return its path."""
    with ZipFile(directory / "cdm.zip", "w") as archive:
        for path in directory.glob("*.csv"):
            archive.write(path, f"site/{path.name}")
    return directory / "cdm.zip"


def remove_date_dashes(rows):
    """Rewrite yyyy-mm-dd dates in the DataFrame `rows` as yyyymmdd."""
    return rows.replace(r"^(\d{4})-(\d\d)-", r"\1\2", regex=True)


EXPORT_FORMATS = {
    "upper-case names": make_rewrite_action(
        lambda rows, path: rows.rename(columns=str.upper).to_csv(path.with_name(path.name.upper()))
    ),
    "tabs, yyyymmdd": make_rewrite_action(
        lambda rows, path: remove_date_dashes(rows).to_csv(path, sep="\t", na_rep="NULL")
    ),
    "semicolons": make_rewrite_action(
        lambda rows, path: rows.replace("5.5", "5,5").to_csv(path, sep=";", na_rep="NA")
    ),
    "gzip": make_rewrite_action(
        lambda rows, path: rows.to_csv(path.with_name(f"cdm.{path.name}.gz"))
    ),
    "parquet parts": make_rewrite_action(write_parquet_parts),
    "duckdb": convert_to_duckdb,
    "zip": convert_to_zip,
}


@pytest.mark.parametrize("export_format", EXPORT_FORMATS)
def test_every_export_format_gives_same_cohort(tmp_path, export_format):
    """The CSV export is converted to `export_format` and extracted again, with the same result."""
    expected = extract_omop_people(tmp_path, PEOPLE, variables=[LATEST_VALUE]).tables["patients"]
    # One person has the outcome on day 40 and a test result (`level`) of 5.5. The other dies of
    # another cause (event 2) on day 900, untested.
    assert expected[["time", "event", "level"]].fillna(0).to_numpy().tolist() == [
        [40, 1, 5.5],
        [900, 2, 0],
    ]
    convert_export = EXPORT_FORMATS[export_format]
    location = convert_export(tmp_path / "export")  # None if the files were rewritten in place
    study = build_omop_study(tmp_path, location, variables=[LATEST_VALUE])
    assert validate_records(study).errors == []
    pd.testing.assert_frame_equal(
        run_omop_extraction(study, tmp_path / "again").tables["patients"], expected
    )


def make_replace_action(table, old, new):
    """Return a function that replaces `old` by `new` in an export's CSV file for `table`."""

    def replace_text(directory):
        path = directory / f"{table}.csv"
        path.write_text(path.read_text().replace(old, new))

    return replace_text


@pytest.mark.parametrize(
    ("corrupt_export", "message"),
    [
        pytest.param(
            make_replace_action("death", "2007-06-20", "06/07/2007"),
            r"death\.csv, row 2: death_date .*unambiguous",
            id="ambiguous date",
        ),
        pytest.param(
            make_replace_action("person", "-4611686018427387903", "-4.61169E+18"),
            "row 3: person_id .*whole number",
            id="rounded id",
        ),
        pytest.param(
            make_replace_action("measurement", "5.5", "high"),
            "row 2: value_as_number .*number",
            id="text value",
        ),
        pytest.param(
            make_replace_action("observation_period", "2015-01-01", ""),
            "row 2: observation_period_end_date .*empty",
            id="empty required cell",
        ),
        pytest.param(
            make_replace_action("person", "year_of_birth", "yob"),
            r"person\.csv: .*year_of_birth.*missing",
            id="missing column",
        ),
        pytest.param(
            make_replace_action("condition_occurrence", ",101,", ",101,,,"),
            "row 3 .*10 cells",
            id="extra cells",
        ),
        pytest.param(
            lambda directory: (directory / "person.csv").unlink(),
            "no table person",
            id="missing table",
        ),
        pytest.param(
            lambda directory: (directory / "death.csv").rename(directory / "death (1).csv"),
            r"death \(1\)\.csv.*not be read",
            id="misnamed file",
        ),
        pytest.param(
            lambda directory: shutil.copy(
                directory / "measurement.csv", directory / "measurement_labs.csv"
            ),
            r"measurement_labs\.csv.*not be read",
            id="additional file for a table",
        ),
        pytest.param(
            lambda directory: shutil.copytree(directory, directory / "old"),
            "table .*both.*old",
            id="two copies",
        ),
        pytest.param(shutil.rmtree, r"data\.omop: .*directory", id="missing export"),
    ],
)
def test_invalid_export_fails_check_and_run_without_leaking_id(tmp_path, corrupt_export, message):
    """The extraction and the check before it both report `message`, with no person's id."""
    corrupt_export(write_export(tmp_path / "export", PEOPLE))
    study = build_omop_study(tmp_path)
    with pytest.raises(InputError, match=message) as exc_info:
        run_omop_extraction(study, tmp_path / "cohort")
    errors = validate_records(study).errors
    assert any(re.search(message, error) for error in errors), errors
    assert "61168" not in str(exc_info.value)  # part of every person_id


def test_conflicting_person_rows_raise_input_error(tmp_path):
    """Giving the second person the first person's id leaves two different rows with one id."""
    first_id, second_id = build_person_ids(PEOPLE).values()
    duplicate_first_id = make_replace_action("person", old=second_id, new=first_id)
    duplicate_first_id(write_export(tmp_path / "export", PEOPLE))
    with pytest.raises(InputError, match=r"conflicting.*person_id"):
        run_omop_extraction(build_omop_study(tmp_path), tmp_path / "cohort")


def build_measured_people(*measurements):
    """Return one person per (value, OMOP unit id), with that result of the lab test `TEST`."""
    day_before_entry = -1
    return {
        index: OmopPerson(measurements=[(TEST, day_before_entry, value, unit_id)])
        for index, (value, unit_id) in enumerate(measurements)
    }


def test_values_are_converted_and_dropped_values_are_counted(tmp_path):
    """Cholesterol (the variable `level`) is converted to mmol/L. Dropped values show here as 0."""
    people = build_measured_people(
        (5, MMOL_PER_L),
        (193.325, MG_PER_DL),  # equal to 5 mmol/L
        (5, NO_UNIT),  # dropped
        (5, KILOGRAM),  # dropped: not a unit of cholesterol
        (500, MMOL_PER_L),  # dropped: outside the valid range of 1 to 20
    )
    cohort = extract_omop_people(tmp_path, people, variables=[CHOLESTEROL])
    assert cohort.tables["patients"].level.fillna(0).tolist() == pytest.approx([5, 5, 0, 0, 0])
    counts = cohort.quality_counts
    assert counts["variable level", "Value of test in an unknown unit or in none: dropped"] == 2
    assert counts["variable level", "Value of test outside the valid range: dropped"] == 1


@pytest.mark.parametrize(
    ("variable", "measurements", "message"),
    [
        (CHOLESTEROL, [(5, NO_UNIT)] * 12, "variable level .*test.*unknown unit"),
        (CHOLESTEROL, [(200, MMOL_PER_L)] * 12, "variable level .*test.*valid range"),
        (
            LATEST_VALUE,
            [(5, MMOL_PER_L), (200, MG_PER_DL)],
            f"variable level mixes .*test.*{MMOL_PER_L}, {MG_PER_DL}",
        ),
    ],
)
def test_mostly_dropped_or_mixed_unit_variable_raises_input_error(
    tmp_path, variable, measurements, message
):
    """The extraction and `validate_records` both reject an unusable variable, named "level".

    `CHOLESTEROL` is unusable if all 12 values are dropped, for lacking a unit or being too high.
    `LATEST_VALUE` declares no unit to convert to, so it is unusable if the units are mixed.
    """
    with pytest.raises(InputError, match=message):
        extract_omop_people(tmp_path, build_measured_people(*measurements), variables=[variable])
    assert not list(tmp_path.glob("cohort/*.parquet"))
    errors = validate_records(build_omop_study(tmp_path, variables=[variable])).errors
    assert "variable level" in errors[0]


def list_matching_concepts(tmp_path, codelist, concepts, extra_tables, codelist_file=None):
    """Return the OMOP ids in `concepts` that match the codelist named `codelist`.

    Each concept is given to its own person as a diagnosis. It matches if that person is positive on
    a binary variable ("flag") defined by the codelist. `extra_tables` has the OMOP vocabulary.
    """
    day_before_entry = -1
    people = {concept: OmopPerson(conditions=[(concept, day_before_entry)]) for concept in concepts}
    flag = {"name": "flag", "kind": "flag", "codelist": codelist}
    files = {codelist: codelist_file} if codelist_file else {}
    cohort = extract_omop_people(tmp_path, people, extra_tables, variables=[flag], files=files)
    return [concept for concept in concepts if cohort.get_patient(concept)["flag"]]


# 1 has the children 2 and 3, 3 has the child 4, and 5 and 6 map to 2 and 4.
HIERARCHY = {
    "concept_ancestor": [
        {"ancestor": ancestor, "descendant": descendant}
        for ancestor, descendant in [(1, 2), (1, 3), (1, 4), (3, 4)]
    ],
    "concept_relationship": [
        {"source": source, "target": target, "relation": "Maps to"}
        for source, target in [(5, 2), (6, 4)]
    ],
}


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([(1, 0, 0, 0), (0, 0, 0, 0)], [1]),
        ([(1, 0, 1, 0)], [1, 2, 3, 4]),
        ([(1, 0, 1, 0), (3, 1, 0, 0)], [1, 2, 4]),
        ([(1, 0, 1, 0), (3, 1, 1, 0)], [1, 2]),
        ([(1, 0, 1, 1), (3, 1, 1, 1)], [1, 2, 5]),
    ],
)
def test_atlas_concept_set_expands_to_expected_concepts(tmp_path, items, expected, suffix):
    """A concept set (a codelist from the OHDSI ATLAS tool) expands through the vocabulary.

    Each item is (concept id, is excluded, includes descendants, includes mapped concepts). In
    `HIERARCHY`, 1 has the children 2 and 3, 3 has the child 4, and 5 and 6 map to 2 and 4.
    """
    file = tmp_path / f"set.{suffix}"
    rows = pd.DataFrame(items, columns=["Concept ID", "Exclude", "Descendants", "Mapped"])
    rows.astype(dict.fromkeys(rows.columns[1:], bool)).to_csv(file, index=False)
    if suffix == "json":
        keys = ("isExcluded", "includeDescendants", "includeMapped")
        json_items = [
            {"concept": {"CONCEPT_ID": concept}, **dict(zip(keys, map(bool, flags), strict=True))}
            for concept, *flags in items
        ]
        file.write_text(json.dumps({"items": json_items}))
    assert list_matching_concepts(tmp_path, "custom", range(7), HIERARCHY, file) == expected


CONCEPTS = [
    {
        "code": code,
        "term": term,
        "domain": domain,
        "vocabulary": vocabulary,
        "concept_code": concept_code,
    }
    for code, term, domain, vocabulary, concept_code in [
        (1, '"Lone" fibrillation', "Condition", "SNOMED", "49436004"),
        (2, "Matched by Read code", "Condition", "Read", "G573000"),
        (3, "Mapping target of the Read code", "Condition", "SNOMED", "999000"),
        (4, "Infarction", "Condition", "ICD10CM", "I21.09"),
        (5, "Prednisolone 5 MG Oral Tablet", "Drug", "RxNorm", "1"),
        (6, "Prednisolone 10 MG/ML Ophthalmic Solution", "Drug", "RxNorm", "2"),
    ]
]


@pytest.mark.parametrize(
    ("codelist", "expected"),
    [("edh_af", [1, 2, 3]), ("uom_cvd_icd", [4]), ("uom_oral_corticosteroids", [5]), ("hiv", [])],
)
def test_builtin_definitions_resolve_with_athena_vocabulary(tmp_path, codelist, expected):
    """Each built-in codelist matches the `expected` concept ids in a vocabulary file.

    In `CONCEPTS`, 1 to 3 are atrial fibrillation (af), 4 is an infarction (cvd), 5 is an oral
    corticosteroid, and 6 is eye drops. None is HIV.
    """
    (tmp_path / "export").mkdir()
    # Files from Athena (OMOP's vocabulary service) are tab-separated and unquoted. One term is
    # given an unbalanced quote, which the reader must tolerate.
    lines = ["concept_id\tconcept_name\tdomain_id\tvocabulary_id\tconcept_code"]
    lines += [
        "\t".join(map(str, concept.values())).replace('Lone"', "Lone") for concept in CONCEPTS
    ]
    (tmp_path / "export/CONCEPT.csv").write_text("\n".join(lines))
    # Concept 3 matches only because concept 2 maps to it.
    extra_tables = {"concept_relationship": [{"source": 2, "target": 3, "relation": "Maps to"}]}
    assert list_matching_concepts(tmp_path, codelist, range(7), extra_tables) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        # Descendants are requested, but the hierarchy table `concept_ancestor` is empty.
        ("concept_id,descendants\n1,true", "descendants.*concept_ancestor"),
        # The code is from SNOMED CT, and is not an OMOP concept id.
        ("conceptId\n49436004", "SNOMED CT.*system: snomed"),
        # The code is from CPRD Aurum, and is not an OMOP concept id.
        ("medcodeid\n1234567890", "Aurum ids.*OMOP"),
        # A spreadsheet has rounded the id.
        ("concept_id\n1\n4.3E+07", r"line 3: '4\.3E\+07'.*concept id"),
    ],
)
def test_invalid_omop_codelist_raises_input_error(tmp_path, text, message):
    """`text` is the content of a codelist's CSV file."""
    (file := tmp_path / "custom.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        list_matching_concepts(
            tmp_path, "custom", [1], {"concept": CONCEPTS, "concept_ancestor": []}, file
        )


def test_answer_concept_sets_smoking_status_but_not_diagnosis(tmp_path):
    """An OMOP observation's answer can set smoking status, but cannot establish a diagnosis.

    A person answers an unidentified question (concept 99) with "ex-smoker" (concept 7) and "atrial
    fibrillation" (concept 1). The latter is ignored, as the question could be about a relative.
    """
    ex_smoker_concept = {
        "code": 7,
        "term": "Ex",
        "domain": "Observation",
        "vocabulary": "SNOMED",
        "concept_code": "8517006",
    }
    person_id = int(build_person_ids(PEOPLE)["a"])
    answers = [
        {"patid": person_id, "date": "2004-01-01", "code": 99, "answer": concept}
        for concept in (1, 7)
    ]
    extra_tables = {"concept": [*CONCEPTS, ex_smoker_concept], "observation": answers}
    cohort = extract_omop_people(tmp_path, PEOPLE, extra_tables, variables=["smoking", "af"])
    assert (cohort.get_patient("a")["smoking"], cohort.get_patient("a")["af"]) == ("ex", 0)
    assert ("variable af", "Nobody has a record of its codelists") in cohort.quality_counts


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("date", ["01/02/2003", "13/02/2003"], ["2003-02-01", "2003-02-13"]),
        ("date", ["01/02/2003", "2/13/2003 0:00"], ["2003-01-02", "2003-02-13"]),
        ("date", ["01/02/2003", "01FEB2003"], ["None", "2003-02-01"]),
        ("date", ["13/02/2003", "02/13/2003"], ["2003-02-13", "None"]),
        ("integer", ["1e+05", "1.974E+03", "7.0"], ["100000", "1974", "7"]),
        ("integer", ["1.23457E+11", "1.234568e+08", "7.5"], ["None"] * 3),
    ],
)
def test_cell_is_parsed_only_if_unambiguous(kind, cells, expected):
    """An ambiguous cell is parsed as null.

    - 01/02/2003 is ambiguous unless another date in the column, such as 13/02/2003, shows whether
      the day comes first. The first such date sets the order for the whole column.
    - An integer in scientific notation is ambiguous if digits may have been lost.
    """
    values, invalid_mask = parse_cells(pa.array(cells), kind, CellFormat())
    assert list(map(str, values.to_pylist())) == expected
    assert invalid_mask.equals(values.is_null())
