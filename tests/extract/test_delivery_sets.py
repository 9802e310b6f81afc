"""Tests of raw CPRD data supplied as sets (batches of patients) of parts (numbered files)."""

import random
import shutil
import zipfile

import pytest
from extract import aurum_builder
from extract.aurum_builder import (
    IMD_FILE,
    AurumPerson,
    build_aurum_study,
    run_aurum_extraction,
    write_delivery,
)

from chariot.errors import InputError
from chariot.extract.check import validate_records

LINKED_FILES = [
    aurum_builder.ELIGIBILITY_FILE,
    aurum_builder.HOSPITAL_FILE,
    aurum_builder.HOSPITAL_PATIENT_FILE,
    aurum_builder.DEATH_FILE,
    IMD_FILE,
]
TREATED = AurumPerson(
    [("edh_sbp", -5, 140)],
    [("uom_statins", -20), ("uom_statins", -50)],
    admissions=[("I21.9", 400)],
    deaths=[("C34", 900)],
    ethnicity="White",
)
UNTREATED = AurumPerson([("edh_sbp", -5, 120)])

# Directory templates for a set's (primary care files, linked files).
LAYOUTS = {
    "numbered": ("Aurum_{n}/{table}", "linked/Aurum_{n}"),
    "linked inside set": ("Aurum_{n}/{table}", "Aurum_{n}/linked"),
    "prefixed linked directory": ("Aurum_{n}", "22_001_Aurum_{n}_linked/Final"),
    "grouped by table": ("{table}/Aurum_{n}", "linked/Aurum_{n}"),
    "table suffix": ("Aurum_{n}_{table}", "Aurum_{n}_linked"),
    "named": ("{set_name}/{table}", "linked/{set_name}"),
}
SET_NAMES = {1: "north", 2: "south", 3: "west"}


def write_delivery_in_sets(directory, people, layout=LAYOUTS["numbered"], order_patids=list):
    """Write raw files for `people` as three sets of patients, and return `directory`.

    The patient, observation and prescription tables of each set are split into three parts.
    `order_patids` orders a set's patient ids before that split. `layout` has two directory
    templates: for primary care files, and for linked (hospital, death and deprivation) files.
    """
    people = dict(enumerate(people))
    # Write one file per table, and then replace each file with its parts.
    write_delivery(directory, people)
    patids = [patid.encode() for patid in aurum_builder.build_patids(people).values()]
    primary_care_files = list(aurum_builder.HEADERS)[:4]  # such as s_Extract_Patient_001.txt
    primary_care_template, linked_template = layout
    for name in [*primary_care_files, *LINKED_FILES]:
        header, *rows = (directory / name).read_bytes().splitlines(keepends=True)
        (directory / name).unlink()
        table = "" if name in LINKED_FILES else name.split("_")[2]
        template = linked_template if name in LINKED_FILES else primary_care_template
        for set_number, set_name in SET_NAMES.items():
            set_directory = directory / template.format(
                n=set_number, set_name=set_name, table=table
            )
            set_directory.mkdir(parents=True, exist_ok=True)
            set_patids = order_patids(patids[set_number - 1 :: 3])
            part_count = 1 if name in LINKED_FILES or table == "Practice" else 3
            for part_index in range(part_count):
                start = part_index * len(set_patids) // part_count
                stop = (part_index + 1) * len(set_patids) // part_count
                part_patids = set_patids[start:stop]
                part_rows = [row for patid in part_patids for row in rows if row.startswith(patid)]
                path = set_directory / name.replace("001", f"{part_index + 1:03d}")
                path.write_bytes(b"".join([header, *(rows if table == "Practice" else part_rows)]))
    return directory


def remove_matching_files(directory, *substrings):
    """Delete the text files whose relative path contains all of `substrings`."""
    paths = [
        path
        for path in directory.rglob("*.txt")
        if all(substring in str(path.relative_to(directory)) for substring in substrings)
    ]
    assert paths
    for path in paths:
        path.unlink()


def list_delivery_errors(delivery):
    """Return the errors that `chariot check` finds in the raw data directory `delivery`."""
    return validate_records(build_aurum_study(delivery)).errors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sets_in_directories_include_every_patient(tmp_path, layout):
    """In every directory layout, all nine patients keep their statin use and hospital event."""
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9, LAYOUTS[layout])
    check_result = validate_records(build_aurum_study(delivery))
    assert check_result.errors == []
    assert "duplicated" not in " ".join(check_result.notes)
    patients = run_aurum_extraction(delivery).tables["patients"]
    assert (patients.statins.sum(), patients.event_hospital.eq(1).sum()) == (9, 9)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("missing_file", "message"),
    [
        ("Observation_002", "part 002 of 003"),
        ("DrugIssue_001", "part 001 of 003"),
        ("DrugIssue", "no drugissue"),
        ("Extract_Patient", "no patient"),
        ("Practice", "no practice"),
        (aurum_builder.HOSPITAL_FILE, "no hospital file"),
        (aurum_builder.DEATH_FILE, "no death record"),
        (IMD_FILE, "no deprivation"),
    ],
)
def test_missing_file_error_names_set_directory(tmp_path, layout, missing_file, message):
    """The second set lacks a file. Extraction and `chariot check` give the same error."""
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9, LAYOUTS[layout])
    # Sets are directories. The "named" layout calls them by region, and the others number them.
    second_set = "south" if layout == "named" else "Aurum_2"
    remove_matching_files(delivery, second_set, missing_file)
    # `[^,]*` allows no comma, so the error cannot list other sets.
    with pytest.raises(InputError, match=f"^[^,]*{second_set}[^,]*{message}") as exc_info:
        run_aurum_extraction(delivery)
    assert list_delivery_errors(delivery) == [str(exc_info.value)]


@pytest.mark.parametrize(
    ("substrings", "message"),
    [
        (["Aurum_2"], "Aurum_2 is missing.*Aurum_3"),
        (["Aurum_3", "Extract"], "Aurum_3 has no patient file"),
        (["linked/Aurum_3"], "Aurum_3 has no hospital file"),
    ],
)
def test_missing_set_directory_raises_input_error(tmp_path, substrings, message):
    """The sets are Aurum_1 to Aurum_3. Files whose paths contain all `substrings` are deleted."""
    remove_matching_files(
        delivery := write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9), *substrings
    )
    with pytest.raises(InputError, match=message):
        run_aurum_extraction(delivery)


def test_zipped_set_is_checked_for_missing_files(tmp_path):
    """The set "south" loses its prescription (drugissue) files before each set is zipped."""
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9, LAYOUTS["named"])
    remove_matching_files(delivery, "south", "DrugIssue")
    for set_name in SET_NAMES.values():
        shutil.make_archive(delivery / set_name, "zip", delivery / set_name)
        shutil.rmtree(delivery / set_name)
    (error,) = list_delivery_errors(delivery)
    assert "south.zip has no drugissue file" in error


def test_downloads_and_partial_copies_are_not_sets(tmp_path):
    """Neither a partial copy nor one of several zip files is mistaken for an incomplete set."""
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9, LAYOUTS["named"])
    # Copy two files of the set "north" to another directory.
    for name in ("Patient/s_Extract_Patient_001.txt", "DrugIssue/s_Extract_DrugIssue_002.txt"):
        (copy := delivery / "unpacked/north" / name).parent.mkdir(parents=True)
        shutil.copy(delivery / "north" / name, copy)
    # Divide the files of the set "south" between two zip files.
    for number, path in enumerate(sorted(delivery.glob("south/*/*.txt"))):
        with zipfile.ZipFile(delivery / f"south/download_{number % 2}.zip", "a") as archive:
            archive.write(path, path.name)
        path.unlink()
    assert run_aurum_extraction(delivery).tables["patients"].statins.sum() == 9
    # A set that really lacks its prescription (drugissue) files is still reported.
    remove_matching_files(delivery, "west", "DrugIssue")
    (error,) = list_delivery_errors(delivery)
    assert "west has no drugissue file" in error


@pytest.mark.parametrize("linked_directory", ["linked", "Aurum_1"])
def test_linked_files_can_be_shared_by_all_sets(tmp_path, linked_directory):
    """One copy of the hospital, death and other linked files can serve all three sets.

    All nine patients have a hospital event, and each must still be found.
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9)
    unsplit_delivery = write_delivery(tmp_path / "unsplit", dict(enumerate([TREATED] * 9)))
    remove_matching_files(delivery, "linked")
    for name in LINKED_FILES:
        shutil.copy(unsplit_delivery / name, delivery / linked_directory)
    assert run_aurum_extraction(delivery).tables["patients"].event_hospital.eq(1).sum() == 9


def sample_people(size=540):
    """Sample patients: about 60% `TREATED`, and 40% with no prescription, admission or death."""
    return random.Random(1).choices([TREATED, UNTREATED], [3, 2], k=size)


def shuffle_patids(patids):
    """Return the patient ids in a reproducible random order."""
    return random.Random(2).sample(patids, len(patids))


@pytest.mark.parametrize("order_patids", [list, shuffle_patids])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("Observation", "last 60 .*no observation"),
        ("DrugIssue", r"last 6\d .*no drugissue"),  # prescriptions
        ("Patient", "60 patients .*no patient file"),
    ],
)
def test_missing_last_part_is_detected_from_patients_without_rows(
    tmp_path, order_patids, table, message
):
    """Losing a table's last file leaves no gap in the numbering, so it is inferred from the rows.

    540 patients in 3 sets, with 3 files per table, give 60 patients per file. The error counts the
    consecutive patients without rows at the end of the set. For prescriptions this can exceed 60,
    because the previous file can end with untreated patients.
    """
    delivery = write_delivery_in_sets(
        tmp_path / "delivery", sample_people(), order_patids=order_patids
    )
    remove_matching_files(delivery, "Aurum_2", f"{table}_003")
    # The error names only the set's directory (Aurum_2) and its file name prefix ("s").
    with pytest.raises(InputError, match=f"^[^,]*Aurum_2, s: (the )?{message}") as exc_info:
        run_aurum_extraction(delivery)
    assert "930000" not in str(exc_info.value)  # the prefix of every patid


def test_missing_part_is_detected_with_unsorted_patient_file(tmp_path):
    """A lost file of 60 patients' observations is detected though the patient file is shuffled.

    With `known_complete=True` the check is skipped, and those patients' blood pressure is missing.
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", sample_people())
    shuffled_delivery = write_delivery_in_sets(
        tmp_path / "shuffled", sample_people(), order_patids=shuffle_patids
    )
    shutil.copytree(
        shuffled_delivery / "Aurum_3/Patient", delivery / "Aurum_3/Patient", dirs_exist_ok=True
    )
    remove_matching_files(delivery, "Aurum_3", "Observation_003")
    # The error names the set's directory (Aurum_3) and its file name prefix ("s").
    with pytest.raises(InputError, match=r"Aurum_3, s: .*last 60 "):
        run_aurum_extraction(delivery)
    patients = run_aurum_extraction(delivery, known_complete=True).tables["patients"]
    assert patients.sbp.isna().sum() == 60


def test_patient_in_two_sets_does_not_mask_missing_part(tmp_path):
    """A lost file covered 60 patients. One also has rows in another set, so 59 are reported."""
    delivery = write_delivery_in_sets(tmp_path / "delivery", sample_people())
    for table in ("Patient", "Observation"):
        name = f"{table}/s_Extract_{table}_003.txt"
        with (delivery / "Aurum_1" / name).open("ab") as file:
            file.write((delivery / "Aurum_2" / name).read_bytes().splitlines(True)[-1])
    remove_matching_files(delivery, "Aurum_2", "Observation_003")
    # The error names the set's directory (Aurum_2) and its file name prefix ("s").
    with pytest.raises(InputError, match=r"Aurum_2, s: .*last 59 "):
        run_aurum_extraction(delivery)


@pytest.mark.parametrize("name", [aurum_builder.HOSPITAL_FILE, aurum_builder.ELIGIBILITY_FILE])
def test_linked_file_that_omits_a_set_raises_input_error(tmp_path, name):
    """Of three sets of 180 patients, the third lacks its hospital or linkage eligibility file.

    The other two sets' files are moved to the top directory, as if they served all the sets. The
    gap can then be detected only from their rows.
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", sample_people())
    for n in (1, 2):
        (delivery / f"linked/Aurum_{n}" / name).rename(delivery / f"{n}_{name}")
    remove_matching_files(delivery, "Aurum_3", name)
    # The error names only the set's directory (Aurum_3) and its file name prefix ("s").
    with pytest.raises(InputError, match=r"^[^,]*Aurum_3, s: all 180 "):
        run_aurum_extraction(delivery)


@pytest.mark.parametrize(
    "people",
    [
        pytest.param(sample_people(), id="40% untreated at random"),
        pytest.param([UNTREATED] * 300, id="all untreated"),
        pytest.param([TREATED] * 6 + [UNTREATED] * 300, id="few treated"),
        pytest.param([TREATED] * 240 + [UNTREATED] * 60, id="trailing block below minimum size"),
        pytest.param([TREATED] * 150 + [AurumPerson(yob=2019)] * 150, id="ineligible infants"),
    ],
)
def test_patients_without_records_are_not_reported_as_missing_part(tmp_path, people):
    """Patients who really have no prescriptions must not be mistaken for a lost file.

    Extraction succeeds, and finds every statin user (`TREATED`).
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", people)
    patients = run_aurum_extraction(delivery).tables["patients"]
    assert patients.statins.sum() == people.count(TREATED)


def test_composite_imd_is_read_and_other_imd_files_are_ignored(delivery):
    """Only Aurum's overall deprivation index (IMD) is read, with the patients' values 7 and 2.

    Three similarly named files have 9 in place of 7, so reading one would change the result.
    """
    content = (delivery / IMD_FILE).read_bytes()
    (delivery / IMD_FILE).rename(delivery / "25_001_Aurum_patient_imdcomposite.txt")
    for file_stem in ("Aurum_patient_imddomains", "Gold_patient_imdcomposite", "patient_imd2015"):
        (delivery / f"25_001_{file_stem}.txt").write_bytes(content.replace(b"\t7", b"\t9"))
    assert list(run_aurum_extraction(delivery).tables["patients"].imd) == [7, 2]
