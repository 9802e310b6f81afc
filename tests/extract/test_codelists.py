"""Tests of matching codelists to the code dictionaries in a `delivery` of raw CPRD Aurum files."""

import re
import shutil

import pandas as pd
import pytest
from extract.aurum_builder import (
    CODES,
    MEDICAL_DICTIONARY_FILE,
    PRODUCT_DICTIONARY_FILE,
    build_aurum_study,
    write_rows,
)

from chariot.extract.codelists.resolver import (
    MISSING_TERM,
    PORTABLE_SOURCE_LABEL,
    resolve_codelists,
)
from chariot.extract.database import connect_database
from chariot.extract.sources.aurum.delivery import find_delivery
from chariot.extract.sources.aurum.lookups import AurumVocabulary
from chariot.files import RESOURCE_DIRECTORY, SYNTHETIC_MARKER


def resolve_test_codelists(delivery, extra_variables=(), **codelists):
    """Look up the study's codelists in the dictionaries of `delivery`; return codes and errors.

    Keyword arguments form the setting extraction.codelists.
    """
    settings = build_aurum_study(
        delivery, codelists=codelists, more_variables=extra_variables
    ).extraction
    with connect_database(settings.memory_limit, threads=1) as database:
        return resolve_codelists(
            settings, AurumVocabulary(database, find_delivery(delivery, settings))
        )


def get_added_codes(codelist):
    """Return the codes of `codelist` that the test added to the dictionary: those below 1000."""
    return {int(code) for code in codelist.terms if len(code) < 4}


def test_concept_expands_only_if_codelist_covers_all_its_read_codes(delivery):
    """A dictionary row with no Read code matches if every Read code of its SNOMED concept does.

    For the codelist edh_smi (severe mental illness):
    - Rows 1 and 3 have a Read code that it selects, and row 8 has a concept that it selects.
    - Row 2 matches, because the only Read code of concept 100 is selected.
    - Rows 5 and 7 do not, because their concepts have unselected Read codes (rows 4 and 6).
    - Row 10 checks only that quotes and non-ASCII characters can be read.
    """
    # Rows to append to the dictionary, as (code, term, Read code, SNOMED concept).
    entries = [
        [1, "Schizophrenia", "E10..00", 100],
        [2, "Schizophrenia, with no Read code", None, 100],
        [3, "Psychotic depression", "E130.00", 200],
        [4, "Depression", "E2B..00", 200],
        [5, "Depression, with no Read code", None, 200],
        [6, "Excluded by its Read code", "E112.00", 300],
        [7, "Same concept as the excluded code", None, 300],
        [8, "Concept listed in the definition", None, 58214004],
        [9, "Read codes are case-sensitive", "e10..00", None],
        [10, '"Morning after" pills \\ caf\xe9 \x92', "E14..00", None],
    ]
    write_rows(delivery / MEDICAL_DICTIONARY_FILE, entries, mode="ab")
    assert get_added_codes(resolve_test_codelists(delivery).codelists["edh_smi"]) == {1, 2, 3, 8}


def test_products_match_whole_words_and_routes_only(delivery):
    """Nystatin is not a statin, and eye drops and creams do not count as systemic drugs."""
    # Rows to append to the dictionary, as (code, unused id, name, route, substance).
    entries = [
        [1, None, "Inegy", "Oral", "Ezetimibe/ Simvastatin"],
        [2, None, "Nystan", "Oral", "Nystatin"],
        [3, None, "ATORVASTATIN 10mg tablets", None, None],
        [4, None, "Timoptol", "Ocular", "Timolol maleate"],
        [5, None, "Timolol 0.25% eye drops", None, None],
        [6, None, "Timolol 10mg", None, None],
        [7, None, "Hydrocortisone 1% cream", None, "Hydrocortisone"],
        [8, None, "Deltacortril", "Oral", "Prednisolone"],
        [9, None, "Cozaar", "Oral", "Losartan potassium"],
    ]
    write_rows(delivery / PRODUCT_DICTIONARY_FILE, entries, mode="ab")
    codelists = resolve_test_codelists(delivery).codelists
    assert get_added_codes(codelists["uom_statins"]) == {1, 3}
    assert get_added_codes(codelists["uom_antihypertensives"]) == {6, 9}
    # ARBs are angiotensin receptor blockers, such as losartan.
    assert get_added_codes(codelists["antihypertensives_without_arbs"]) == {6}
    assert get_added_codes(codelists["uom_oral_corticosteroids"]) == {8}


def test_licensed_data_requires_explicit_codelist_source(delivery):
    """For real data, the user must opt in to the unreviewed built-in ("portable") codelists."""
    assert resolve_test_codelists(delivery).errors == []
    (delivery / SYNTHETIC_MARKER).unlink()  # the data are now treated as real
    (error,) = resolve_test_codelists(delivery).errors
    assert "no clinical review" in error
    assert resolve_test_codelists(delivery, portable=True).errors == []


def test_codelist_directory_falls_back_to_builtin_definitions(delivery, tmp_path):
    """Files in the user's directory replace the built-in ("portable") codelists that they name.

    Other codelists, such as edh_af, stay built-in. `CODES` has the one test code of each codelist.
    """
    # Two more dictionary rows, as (code, term, Read code, SNOMED concept).
    write_rows(
        delivery / MEDICAL_DICTIONARY_FILE,
        [[1, "Type 2", None, 555], [2, "Other", None, 556]],
        mode="ab",
    )
    files = {
        "analysis/edh_cvd_medcodeid.csv": f'"medcodeid"\n"{CODES["edh_af"]}"\n"12345678901234500"',
        "old/edh_cvd_medcodeid.csv": "medcodeid\n1",
        "analysis/ah_copd.csv": f"medcode,medcodeid\n1,{CODES['edh_ra']}",
        "analysis_snomed/edh_t2dia_snomed.csv": "SnomedCTConceptId\n555\n777",
        "icd/exclusion_icd.csv": "ICD10\nI61\nI62\nI62.9",
    }
    for name, text in files.items():
        (path := tmp_path / "authors" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    result = resolve_test_codelists(delivery, folder=tmp_path / "authors")
    codelists = result.codelists
    assert result.errors == []
    # The file in analysis/ is used, not the one in old/. Its second code is not in the dictionary.
    assert codelists["edh_cvd"].terms == {
        CODES["edh_af"]: "edh_af",
        "12345678901234500": MISSING_TERM,
    }
    # That code has only zeros after digit 15, so a note warns of rounding by a spreadsheet.
    assert re.search("rounded 1 .*line 3", " ".join(result.notes))
    # The built-in edh_exclusion is defined to include edh_cvd, so it gains the user's codes.
    assert set(codelists["edh_cvd"].terms) < set(codelists["edh_exclusion"].terms)
    assert codelists["ah_copd"].source == "ah_copd.csv"
    # SNOMED concept 555 matches code 1, and concept 777 matches nothing.
    assert (codelists["edh_t2dia"].terms, codelists["edh_t2dia"].unmatched_count) == (
        {"1": "Type 2"},
        1,
    )
    # I61 includes its subcodes. I62 does not, because the file lists one of them separately.
    assert "I610" in codelists["uom_exclusion_icd"].expand_code("I61")
    assert codelists["uom_exclusion_icd"].expand_code("I62") == ["I62"]
    assert codelists["edh_af"].source == PORTABLE_SOURCE_LABEL


def test_workbook_is_used_only_if_codelist_has_no_other_file(delivery, tmp_path):
    """For the codelist edh_af, an Excel file is read unless a CSV file of that name exists."""
    (directory := tmp_path / "lists").mkdir()
    codes = pd.DataFrame({"medcodeid": [CODES["edh_af"]]})
    codes.to_excel(directory / "edh_af.xlsx")
    assert (
        resolve_test_codelists(delivery, folder=directory).codelists["edh_af"].source
        == "edh_af.xlsx"
    )
    codes.to_csv(directory / "edh_af.csv")
    result = resolve_test_codelists(delivery, folder=directory)
    assert (result.errors, result.codelists["edh_af"].source) == ([], "edh_af.csv")


def test_read_codes_and_dmd_ids_resolve_through_the_dictionaries(delivery, tmp_path):
    """Codelists of Read codes or NHS drug (dm+d) ids are translated to CPRD's codes.

    A full Read code has seven characters, of which the last two distinguish synonyms.

    - The list "long" has a full code, so its "6624" is read as 6624.00 (CPRD code 1).
    - The list "short" has none, so its "6624" also matches the synonym 6624.11 (CPRD code 2).
    - The list "drug" matches CPRD code 3, a code of the prescription ("drugissue") table.
    """
    # Append dictionary rows, as (CPRD code, term, Read code, SNOMED concept).
    medical_rows = [[1, "a", "6624.00", None], [2, "b", "6624.11", None]]
    write_rows(delivery / MEDICAL_DICTIONARY_FILE, medical_rows, mode="ab")
    # A product row is (CPRD code, dm+d id, name, route, substance).
    product_rows = [[3, 52911000001107, "c", None, None]]
    write_rows(delivery / PRODUCT_DICTIONARY_FILE, product_rows, mode="ab")
    texts = {"long": "Readcode\n6624\nG20..00", "short": "Readcode\n6624"}
    texts["drug"] = "snomed_id\n52911000001107"
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    variables = [{"name": name, "kind": "flag", "codelist": name} for name in texts]
    codelists = resolve_test_codelists(
        delivery, variables, files={name: tmp_path / name for name in texts}
    ).codelists
    assert [get_added_codes(codelists[name]) for name in texts] == [{1}, {1, 2}, {3}]
    assert codelists["drug"].kind == "drugissue"


def test_edited_definition_reports_user_file_as_source(delivery, tmp_path):
    """The user redefines the codelist edh_af as Read code G2 (hypertension) in their own file.

    That file is reported as its source. The user also copies a built-in file without editing it.
    Its codelists, such as edh_migraine, are still reported as built-in ("portable").
    """
    (tmp_path / "mine.yaml").write_text("edh_af: {read: G2}")
    shutil.copy(RESOURCE_DIRECTORY / "codelists" / "conditions.yaml", tmp_path)
    codelists = resolve_test_codelists(delivery, definitions=tmp_path).codelists
    assert list(codelists["edh_af"].terms) == [CODES["edh_hypertension"]]
    assert codelists["edh_af"].source == "definition in mine.yaml"
    assert codelists["edh_migraine"].source == PORTABLE_SOURCE_LABEL


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        # The code is not in the dictionary.
        ("edh_af", "medcodeid\n123456789", "edh_af.*matches nothing"),
        # The header shows the wrong type of code: medical, drug product or ICD-10.
        ("edh_af", "prodcodeid\n123456789", "edh_af needs medical"),
        ("uom_antihypertensives", "medcodeid\n123456789", "uom_antihypertensives needs product"),
        ("uom_cvd_icd", "snomed_id\n22298006", "uom_cvd_icd needs ICD-10"),
        # The header does not identify a coding system.
        ("edh_af", "code\n123456789", "`system`.*files.edh_af"),
        # The codelist's name is misspelt.
        ("edh_fa", "medcodeid\n123456789", "extraction.codelists.files: .*edh_fa"),
    ],
)
def test_invalid_codelist_file_is_reported(delivery, tmp_path, name, text, message):
    """A file with content `text` is given for the codelist `name`, and must cause one error."""
    (path := tmp_path / "list.csv").write_text(text)
    (error,) = resolve_test_codelists(delivery, files={name: path}).errors
    assert re.search(message, error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edh_af: {includes: edh_af}", "edh_af includes itself"),
        # The first Read code (index 0) is a fragment of SQL, not a valid code.
        ('edh_af: {read: "G2\') OR (true"}', r"edh_af: read\.0"),
        # Blood pressure needs primary care ("medical") codes, not ICD-10 codes.
        ("edh_sbp: {icd10: I10}", "edh_sbp.*ICD-10.*medical"),
        # No Read code in the dictionary starts with Z9999.
        ("edh_af: {read: Z9999}", "edh_af.*matches nothing"),
    ],
)
def test_invalid_definition_is_reported(delivery, tmp_path, text, message):
    """`text` is a user's YAML definition of a codelist, and `message` matches the first error."""
    (tmp_path / "mine.yaml").write_text(text)
    assert re.search(message, resolve_test_codelists(delivery, definitions=tmp_path).errors[0])
