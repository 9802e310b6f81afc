"""Tests of reading a delivery (a directory of raw CPRD Aurum files), intact or corrupted."""

import io
import re
import shutil
import zipfile

import pytest
from extract import aurum_builder
from extract.aurum_builder import (
    DRUG_ISSUE_FILE,
    HEADERS,
    IMD_FILE,
    OBSERVATION_FILE,
    PATIENT_FILE,
    build_aurum_study,
    run_aurum_extraction,
    write_rows,
)

from chariot.errors import InputError
from chariot.extract.archives import SourceFile
from chariot.extract.check import validate_records
from chariot.extract.database import RowCounts
from chariot.extract.sources.aurum import reader
from chariot.extract.sources.aurum.reader import read_blocks

PATID = "9300000000000000000"


def build_zip(files):
    """Return the bytes of a zip archive of `files`, a mapping from name to content."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def pop_file(directory, name):
    """Delete a file, and return its content."""
    content = (directory / name).read_bytes()
    (directory / name).unlink()
    return content


def replace_in_file(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def append_observations(directory, *rows):
    """Append `rows` to the file of clinical observations in `directory`."""
    write_rows(directory / OBSERVATION_FILE, rows, "ab")


def extract_table_bytes(delivery):
    """Extract `delivery`, and return the bytes of each cohort table's Parquet file."""
    run_aurum_extraction(delivery)
    cohort_directory = delivery.with_name(f"{delivery.name} cohort")
    return [
        (cohort_directory / f"{name}.parquet").read_bytes() for name in aurum_builder.COHORT_TABLES
    ]


def test_packaging_and_formatting_do_not_change_tables(delivery):
    """Harmless variations in how the raw files are supplied must give byte-identical tables."""
    expected = extract_table_bytes(delivery)
    # Other line endings, date and code formats, header case and missing-value text.
    for name in (PATIENT_FILE, aurum_builder.HOSPITAL_FILE):
        replace_in_file(delivery / name, b"\r\n", b"\n")
    replace_in_file(
        delivery / aurum_builder.HOSPITAL_FILE, b"05/02/2006\tI21.9", b"2006/02/05\tI219"
    )
    replace_in_file(delivery / PATIENT_FILE, b"patid", b"\xef\xbb\xbfPATID")  # a byte order mark
    replace_in_file(delivery / PATIENT_FILE, b"\t\t", b"\tNA\t")
    # A duplicated file, a file with no rows, Windows-1252 text and blank rows.
    shutil.copy(delivery / PATIENT_FILE, delivery / "s_Extract_Patient_002.txt")
    write_rows(delivery / "s_Extract_DrugIssue_002.txt", [HEADERS[DRUG_ISSUE_FILE].split()])
    replace_in_file(delivery / DRUG_ISSUE_FILE, b"quantity", "quantité".encode("cp1252"))
    replace_in_file(delivery / DRUG_ISSUE_FILE, b"\t28\r", "\t½ – Ménière’s…\r".encode("cp1252"))
    append_observations(delivery, [], [None] * 7)
    # A file that is present both zipped and unzipped, and files in nested archives.
    (delivery / f"{DRUG_ISSUE_FILE}.zip").write_bytes(
        build_zip({DRUG_ISSUE_FILE: (delivery / DRUG_ISSUE_FILE).read_bytes()})
    )
    archive_members = {
        f"435910.{OBSERVATION_FILE}.zip": build_zip(
            {OBSERVATION_FILE: pop_file(delivery, OBSERVATION_FILE)}
        )
    }
    archive_members["linked/more.zip"] = build_zip(
        {IMD_FILE: pop_file(delivery, IMD_FILE), f"__MACOSX/._{IMD_FILE}": "junk"}
    )
    (delivery / "download.zip").write_bytes(build_zip(archive_members))
    # Irrelevant files with misleading names, and a circular symbolic link.
    (delivery / "practice_imd_22.txt").write_text("pracid\te2019_imd_5\n1\t1\n")
    (delivery / "hes_patient_study_Extract_Staff_001.txt").write_text("staffid\n")
    (delivery / "loop").symlink_to(delivery)
    assert validate_records(build_aurum_study(delivery)).errors == []
    assert extract_table_bytes(delivery) == expected


def write_nested_zip(directory):
    """Write a zip archive that is nested six levels deep."""
    content = b""
    for _ in range(6):
        content = build_zip({"more.zip": content})
    (directory / "deep.zip").write_bytes(content)


def make_rename_action(old, new):
    """Return a function that renames the file `old` to `new` in a given directory."""
    return lambda directory: (directory / old).rename(directory / new)


def make_delete_action(name):
    """Return a function that deletes the file `name` from a given directory."""
    return lambda directory: (directory / name).unlink()


def make_write_action(name, content):
    """Return a function that writes `content` to the file `name` in a given directory."""
    return lambda directory: (directory / name).write_bytes(content)


def make_replace_action(name, old, new):
    """Return a function that replaces `old` by `new` in the file `name` of a given directory."""
    return lambda directory: replace_in_file(directory / name, old, new)


def make_append_action(name, content):
    """Return a function that appends `content` to the file `name` in a given directory."""
    return lambda directory: (directory / name).write_bytes(
        (directory / name).read_bytes() + content
    )


def add_incomplete_set(directory):
    """Add a second batch of patients (a CPRD "set") that has a patient file but no other table."""
    shutil.copy(directory / PATIENT_FILE, directory / "s_set2_Extract_Patient_001.txt")


# Each kind of corruption: (the function that applies it, the expected error pattern).
CORRUPTIONS = {
    "missing part": (
        make_rename_action(DRUG_ISSUE_FILE, "s_Extract_DrugIssue_002.txt"),
        "part 001 of 002",
    ),
    "incomplete set": (add_incomplete_set, "set2 .*no observation"),
    "missing death file": (make_delete_action(aurum_builder.DEATH_FILE), "no death record"),
    "missing region file": (make_delete_action(aurum_builder.REGION_FILE), r"no Region\.txt"),
    "missing dictionary": (
        make_delete_action(aurum_builder.MEDICAL_DICTIONARY_FILE),
        "no medical dictionary",
    ),
    "GOLD header": (make_replace_action(OBSERVATION_FILE, b"medcodeid", b"medcode"), "CPRD GOLD"),
    "missing column": (
        make_replace_action(OBSERVATION_FILE, b"obsdate", b"date"),
        "no column obsdate",
    ),
    "Townsend score instead of IMD": (
        make_replace_action(IMD_FILE, b"e2019_imd_20", b"townsend2011_20"),
        "e2019_imd_20.*Townsend",
    ),
    "comma separator": (make_replace_action(PATIENT_FILE, b"\t", b","), "line 1: .*tab-separated"),
    "short row": (
        make_append_action(OBSERVATION_FILE, f"{PATID}\t9".encode()),
        "line 5: 2 fields.* 7",
    ),
    "patid in scientific notation": (
        make_replace_action(DRUG_ISSUE_FILE, PATID.encode(), b"9.3E+18"),
        "line 2: .*patid.*whole number",
    ),
    "decimal comma": (
        make_replace_action(OBSERVATION_FILE, b"\t140\t", b"\t140,5\t"),
        "line 2: .*column value.*number",
    ),
    "month-first date": (
        make_replace_action(OBSERVATION_FILE, b"27/12", b"12/27"),
        "line 2: .*obsdate.*month first",
    ),
    "two-digit year": (
        make_replace_action(DRUG_ISSUE_FILE, b"/2004", b"/04"),
        "issuedate.*unreadable",
    ),
    "oversized line": (make_append_action(OBSERVATION_FILE, b"9" * 3_000_000), "line 5: .*bytes"),
    "truncated zip": (
        make_write_action("part.zip", build_zip({"a.txt": "a" * 100})[:-30]),
        r"part\.zip.*damaged",
    ),
    "unsupported archive": (make_write_action("set2.7z", b"7z"), r"set2\.7z.*zip"),
    "deeply nested zip": (write_nested_zip, r"deep\.zip.*nested.* 4 "),
    "zip bomb": (
        make_write_action("bomb.zip", build_zip({DRUG_ISSUE_FILE: bytes(20_000_000)})),
        r"bomb\.zip.*200 times",
    ),
}


@pytest.mark.parametrize(("corrupt_delivery", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_delivery_fails_check_and_run_without_leaking_patid(
    delivery, corrupt_delivery, message
):
    """The check and the extraction both report `message`; no patient id or output is exposed."""
    corrupt_delivery(delivery)
    errors = validate_records(build_aurum_study(delivery)).errors
    assert any(re.search(message, error) for error in errors), errors
    with pytest.raises(InputError, match=message) as exc_info:
        run_aurum_extraction(delivery)
    assert PATID[:12] not in str(exc_info.value)  # the prefix of every test patient's id
    assert not list(delivery.parent.glob("* cohort/*"))  # the output directory has no files


def test_check_reports_all_errors(delivery):
    """Three corruptions and one configuration error are reported together."""
    for name in ("missing part", "missing column", "missing region file"):
        corrupt_delivery, _ = CORRUPTIONS[name]
        corrupt_delivery(delivery)
    # Without this marker file the data are treated as real, so unset codelists are a fourth error.
    (delivery / "SYNTHETIC.md").unlink()
    assert len(validate_records(build_aurum_study(delivery)).errors) == 4


def test_check_estimates_row_count_and_detects_truncated_file(delivery):
    """20,000 rows are added to a two-patient delivery, and then an incomplete final line."""
    # Each row is (patient id, observation id, date, entry date, code, value, unit).
    append_observations(
        delivery, *[[PATID, 10**6 + n, "01/01/2001", None, 1, 1, 1] for n in range(20_000)]
    )
    notes = " ".join(validate_records(build_aurum_study(delivery)).notes)
    assert "2 patients, 20,000 observations" in notes
    assert "of disk" in notes  # the estimate of the disk space needed
    make_append_action(OBSERVATION_FILE, b"93\t1")(delivery)
    (error,) = validate_records(build_aurum_study(delivery)).errors
    assert "last line is truncated" in error


def test_error_line_number_is_correct_across_blocks(delivery):
    """A one-field row is reported by its line in the file, though read in 1,000-byte blocks."""
    append_observations(delivery, *[[PATID, 1, None, None, 1, 1, 1]] * 500, [], [PATID])
    # The short row follows the header, 3 existing rows, 500 added rows and a blank line.
    with pytest.raises(InputError, match="line 506: 1 fields"):
        list(
            read_blocks(
                "observation",
                SourceFile(delivery / OBSERVATION_FILE),
                RowCounts(),
                block_bytes=1000,
            )
        )


def test_arrow_csv_reader_receives_no_python_owned_buffer(delivery, monkeypatch):
    """Arrow must parse its own copy of the bytes, or the process can abort when Python exits.

    The abort occurs if an Arrow thread frees a Python object. The test file has 3 rows.
    """
    read_csv = reader.csv.read_csv
    is_mutable_flags = []

    def spy_read_csv(source, *options):
        # A buffer that wraps Python bytes is immutable, whereas one that Arrow owns is mutable.
        is_mutable_flags.append(source.read_buffer().parent.is_mutable)
        source.seek(0)
        return read_csv(source, *options)

    monkeypatch.setattr(reader.csv, "read_csv", spy_read_csv)
    (block,) = read_blocks("observation", SourceFile(delivery / OBSERVATION_FILE), RowCounts())
    assert (len(block), is_mutable_flags) == (3, [True])


def test_conflicting_patient_rows_report_lines_without_patid(delivery):
    """Line 4 is appended. It repeats the patient on line 2, but with another year of birth."""
    # The row begins with the patient id, practice id, gender and year of birth.
    row = [PATID, 10001, 2, 1961, None, "01/01/2000", None, 1, None]
    write_rows(delivery / PATIENT_FILE, [row], mode="ab")
    with pytest.raises(InputError, match=r"001.txt, line 2; .*001.txt, line 4") as exc_info:
        run_aurum_extraction(delivery)
    assert PATID not in str(exc_info.value)


@pytest.mark.parametrize(
    ("quantile_count", "expected"), [(5, [18.5, 6.5]), (10, [9.5, 3.5]), (20, [5, 2])]
)
def test_coarser_imd_is_rescaled_to_twentieths(delivery, quantile_count, expected):
    """A deprivation (IMD) quantile is converted to its midpoint on a scale of 20 quantiles.

    The two patients are in quantiles 5 and 2. For example, quintile 5 covers twentieths 17 to 20,
    so it becomes 18.5. The data quality table reports the conversion.
    """
    replace_in_file(delivery / IMD_FILE, b"imd_20", f"imd_{quantile_count}".encode())
    replace_in_file(delivery / IMD_FILE, b"\t7", b"\t5")  # 7 would not be a valid quintile
    cohort = run_aurum_extraction(delivery)
    assert list(cohort.tables["patients"].imd) == expected
    assert any("IMD in" in reason for _, reason in cohort.quality_counts) == (quantile_count != 20)


@pytest.mark.parametrize(
    ("numbering", "expected_region"), [("older", "London"), ("newer", "South West")]
)
def test_region_names_follow_config_without_lookup_file(delivery, numbering, expected_region):
    """CPRD has an older and a newer region numbering, and the `regions` setting chooses one.

    Both patients are in region 9, whose name differs between the numberings.
    """
    (delivery / aurum_builder.REGION_FILE).unlink()
    assert set(run_aurum_extraction(delivery, regions=numbering).tables["patients"].region) == {
        expected_region
    }


def test_follow_up_after_end_of_hospital_records_is_rejected(delivery):
    """Admissions end in March 2015, so follow-up to the default 2020 would miss hospital events.

    The end of the records is checked only if there are at least 1,000 admissions.
    """
    # Each row is (patient id, admission id, date, ICD-10 code).
    write_rows(
        delivery / aurum_builder.HOSPITAL_FILE,
        [[1, n, "01/03/2015", "J18"] for n in range(1000)],
        mode="ab",
    )
    with pytest.raises(InputError, match=r"March 2015.*extraction\.study_end"):
        run_aurum_extraction(delivery)
    assert len(run_aurum_extraction(delivery, study_end="2015-03-31").tables["patients"]) == 2


def test_extraction_without_linkage_uses_only_primary_care(delivery, people):
    """Without linked hospital and death data, only the first patient's outcome is found.

    The first patient's outcome is recorded in primary care, and the second's only in hospital.
    """
    for name in (
        aurum_builder.HOSPITAL_FILE,
        aurum_builder.DEATH_FILE,
        aurum_builder.ELIGIBILITY_FILE,
    ):
        (delivery / name).unlink()
    cohort = run_aurum_extraction(delivery, people, linkage=False)
    assert [cohort.get_patient(name)["event"] for name in people] == [1, 0]
    assert "time_hospital" not in cohort.tables["patients"]
    steps = " ".join(cohort.tables["cohort_flow"].description)
    assert "No excluding diagnosis in primary care" in steps
    assert "hospital" not in steps


@pytest.mark.parametrize(
    ("setting", "fields"),
    [("exclude", {"label": "Admitted"}), ("more_variables", {"name": "admitted", "kind": "flag"})],
)
def test_hospital_diagnoses_are_rejected_without_linkage(delivery, setting, fields):
    """An ICD-10 codelist needs linked hospital data, whether used in an exclusion or a variable."""
    declaration = {"codelist": "heart_failure_icd", **fields}
    with pytest.raises(InputError, match=r"heart_failure_icd.*extraction\.linkage"):
        run_aurum_extraction(delivery, linkage=False, **{setting: [declaration]})


def test_empty_cohort_error_names_exclusion_step(delivery):
    """Every test patient is in practice 10001, so excluding that practice leaves no one."""
    with pytest.raises(InputError, match=r"No patient.*excluded \(merged\) practice"):
        run_aurum_extraction(delivery, excluded_practices=[10001])
