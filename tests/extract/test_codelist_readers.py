"""Tests of reading codelist files, both published ones and those saved from spreadsheets."""

import re

import pandas as pd
import pytest

from chariot.errors import InputError
from chariot.extract.codelists.readers import read_codelist
from chariot.study.extraction import CodelistFile

SMOKING_FILE = "exeter/exeter_medcodelist_smoking.txt"
HUPIO_PATTERN = "hdruk/lewer_HUPIO_*"
# (file pattern, reader options, expected code count, expected coding system)
PUBLISHED_CODELISTS = [
    ("chariot/edh_sbp_medcodeid.csv", {}, 18, "medcodeid"),
    ("chariot/edh_bmi_medcodeid.csv", {}, 11, "medcodeid"),
    ("chariot/height_medcodeid.csv", {}, 2, "medcodeid"),
    ("chariot/weight_medcodeid.csv", {}, 3, "medcodeid"),
    ("head/COPD.csv", {}, 88, "medcodeid"),
    ("pdc/zdrugsA.txt", {}, 18, "prodcodeid"),
    ("pdc/anxietyAurum.txt", {}, 240, "medcodeid"),
    (SMOKING_FILE, {}, 198, "medcodeid"),
    *[
        (SMOKING_FILE, {"where": {"qrisk2_cat": category}}, code_count, "medcodeid")
        for category, code_count in enumerate([14, 39, 136, 3, 6])
    ],
    ("exeter/exeter_prodcodelist_statins.txt", {}, 95, "prodcodeid"),
    ("exeter/exeter_icd10_stroke.txt", {}, 12, "icd10"),
    ("exeter/exeter_snomed_codelist_af_final.csv", {}, 55, "medcodeid"),
    ("lshtm/codelist_ethnicity_aurum.txt", {}, 280, "medcodeid"),
    ("lshtm/codelist_ethnicity_aurum.txt", {"where": {"eth5": "0. White"}}, 74, "medcodeid"),
    ("hdruk/kuan_myocardial_infarction_*", {}, 5, "icd10"),
    ("hdruk/kuan_hypertension_*", {}, 88, "read"),
    (HUPIO_PATTERN, {"where": {"Data-base": "AURUM", "Type": "Medcode"}}, 173, "medcodeid"),
    (HUPIO_PATTERN, {"where": {"Type": "Prodcode"}}, 26, "prodcodeid"),
    (HUPIO_PATTERN, {"column": "code"}, 173 + 26, None),
    ("opencodelists/*prednisolone*", {}, 144, "snomed"),
]


@pytest.fixture
def read_published(reference_directory):
    """A function that reads the one reference codelist that matches a glob pattern."""

    def read_matching_file(pattern, **options):
        (path,) = (reference_directory / "codelists").glob(pattern)
        return read_codelist(CodelistFile(path=path, **options))

    return read_matching_file


@pytest.fixture
def parse_codes(tmp_path):
    """A function that writes text to a codelist file and returns the parsed codes."""

    def parse_text(text, encoding="utf-8", **options):
        (path := tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_codelist(CodelistFile(path=path, **options)).codes

    return parse_text


@pytest.mark.parametrize(("pattern", "options", "code_count", "system"), PUBLISHED_CODELISTS)
def test_published_codelist_has_expected_size_and_system(
    read_published, pattern, options, code_count, system
):
    """`pattern` is a glob for one published file, and `system` is its coding system."""
    codelist = read_published(pattern, **options)
    assert (len(codelist.codes), codelist.system) == (code_count, system)
    assert system in ("read", "icd10") or all(code.isdigit() for code in codelist.codes)


def test_read_code_suffix_is_restored(read_published):
    """Read codes that look like decimals, such as 6624.00, must keep their final ".00"."""
    assert {"6624.00", "6627.00", "6628.00"} < set(
        read_published("hdruk/kuan_hypertension_*").codes
    )


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("pdc/anxietyGold.txt", {}),
        ("pdc/anxietyGold.txt", {"column": "medcode"}),
        ("pdc/anxietyGold.txt", {"column": "medcode", "system": "medcodeid"}),
        (HUPIO_PATTERN, {"where": {"Data-base": "GOLD"}}),
    ],
)
def test_gold_medcodes_are_rejected(read_published, pattern, options):
    """Code ids from the CPRD GOLD database have different meanings in CPRD Aurum."""
    with pytest.raises(InputError, match="CPRD GOLD"):
        read_published(pattern, **options)


def test_read_code_column_of_gold_codelist_is_accepted(read_published):
    """Unlike the CPRD GOLD database's own code ids, its Read codes are valid in CPRD Aurum."""
    assert read_published("pdc/anxietyGold.txt", column="readcode").codes[0] == "E200111"


def test_scientific_notation_error_gives_line_number(read_published):
    """This published file has long codes that were rounded to scientific notation."""
    with pytest.raises(InputError, match=r"ALLDIABETESCODES.txt, line 4, column medcodeA"):
        read_published("pdc/ALLDIABETESCODES.txt")


@pytest.mark.parametrize(
    "text",
    [
        "medcodeid,term\n11924511000006113,a\n253669010,b\n",
        '\ufeffTerm;MedCodeId\r\n"a; b";11924511000006113#\r\n;\r\nc;x253669010\r\n;NA\r\n',
        "Our list\n\nmedcode\tMEDCODEID\n1\t'11924511000006113\n2\t 253669010 \n3\t253669010.0",
    ],
    ids=["plain CSV", "BOM, semicolons and text markers", "title line, tabs and duplicates"],
)
def test_layouts_give_the_same_codes(parse_codes, text):
    assert parse_codes(text) == ["11924511000006113", "253669010"]


def format_birmingham_codelist(id_column, database, *codes):
    """Return a codelist of `codes` in the University of Birmingham's CSV layout.

    Only the first row has a Read code, so reading the READ_CODE column would lose codes.
    """
    rows = (
        f'"{code}","A term","{("G573.00" if index == 0 else "")}","{database}"\n'
        for index, code in enumerate(codes)
    )
    return f'"{id_column}","DESCRIPTION","READ_CODE","DATABASE"\n' + "".join(rows)


@pytest.mark.parametrize(
    ("id_column", "database", "codes", "system"),
    [
        ("MEDICAL_CODE_ID", "CPRD_AURUM", ["253669010", "11924511000006113"], "medcodeid"),
        ("MEDICAL_CODE_ID", "", ["253669010", "11924511000006113"], "medcodeid"),
        ("DRUG_CODE_ID", "CPRD_AURUM", ["819941000033119", "11275941000033119"], "prodcodeid"),
        ("MEDICAL_CODE_ID", "ICD10", ["I48", "I480"], "icd10"),
        ("MEDICAL_CODE_ID", "IMRD", ["G573.00", "3272.00"], "read"),
    ],
)
def test_birmingham_codelist_uses_id_column(tmp_path, id_column, database, codes, system):
    """In Birmingham's layout, codes come from the id column, not the mostly empty READ_CODE.

    The coding system is inferred from the id column's name and the DATABASE column.
    """
    (path := tmp_path / "list.csv").write_text(
        format_birmingham_codelist(id_column, database, *codes)
    )
    codelist = read_codelist(CodelistFile(path=path))
    assert (codelist.codes, codelist.system) == (codes, system)


@pytest.mark.parametrize(
    ("id_column", "database", "message"),
    [
        ("MEDICAL_CODE_ID", "CPRD_GOLD", "CPRD GOLD"),
        ("MEDICAL_CODE_ID", "", "CPRD GOLD"),
        ("medcodeid", "GOLD", "CPRD GOLD"),
        ("DRUG_CODE_ID", "IMRD", "line 2.*IMRD.*Aurum"),
        ("DRUG_CODE_ID", "UHB", "line 2.*UHB.*Aurum"),
    ],
)
def test_ids_from_other_databases_are_rejected(parse_codes, id_column, database, message):
    """Only code ids from the CPRD Aurum database are usable, not those of CPRD GOLD, IMRD or UHB.

    If `database` is blank, ids as short as these are assumed to come from CPRD GOLD.
    """
    with pytest.raises(InputError, match=message):
        parse_codes(format_birmingham_codelist(id_column, database, "1268", "111876"))


@pytest.mark.parametrize(
    ("column", "code", "blank_count"),
    [("READ_CODE", "G573.00", 2), ("snomed", "49436004", 2), ("medcodeid", "253669010", 5)],
)
def test_column_with_many_blanks_requires_explicit_selection(
    parse_codes, column, code, blank_count
):
    """Many blanks suggest the wrong column, so the user must name it or filter the blanks out."""
    text = f"our id,{column}\n" + f"1,{code}\n" * (20 - blank_count) + "2,\n" * blank_count
    first_blank_line = 22 - blank_count  # the header is line 1, and the blank rows come last
    with pytest.raises(InputError, match=f"blank.* {blank_count} of 20 .*line {first_blank_line}"):
        parse_codes(text)
    assert parse_codes(text, column=column) == [code]
    assert parse_codes(text, where={"our id": 1}) == [code]


def test_cp1252_text_in_other_columns_is_accepted(parse_codes):
    """Accented Windows-1252 text in a title, header or description does not prevent reading."""
    text = "Ménière’s\nmedcodeid,térm,type,coding_system\n253669010,Sjögren’s,é,é\n"
    assert parse_codes(text, "cp1252") == ["253669010"]


def test_read_codes_are_normalised(parse_codes):
    """An ellipsis becomes three dots, and short codes are padded with dots to five characters."""
    assert parse_codes("readcode\nEMISNQ123\nG2…\nG573\n") == ["EMISNQ123", "G2...", "G573."]


def test_stata_file_reads_strings_and_rejects_rounded_floats(tmp_path):
    """A 17-digit code is exact as a string, but a float cannot hold all of its digits."""
    pd.DataFrame({"medcodeid": ["11924511000006113"]}).to_stata(path := tmp_path / "list.dta")
    assert read_codelist(CodelistFile(path=path)).codes == ["11924511000006113"]
    pd.DataFrame({"medcodeid": [11924511000006113.0]}).to_stata(path)
    with pytest.raises(InputError, match="rounded"):
        read_codelist(CodelistFile(path=path))


def test_excel_file_reads_exact_codes_and_rejects_rounded_codes(tmp_path):
    """Excel keeps 15 digits of a number, so a 17-digit code is exact only if stored as text."""

    def read_from_excel(*codes):
        sheet = pd.DataFrame({"term": "Ménière", "MedCodeId": pd.Series(codes, dtype=object)})
        sheet.to_excel(path := tmp_path / "list.xlsx", index=False, startrow=2)
        return read_codelist(CodelistFile(path=path)).codes

    assert read_from_excel(406861000000119, "11924511000006113") == [
        "406861000000119",
        "11924511000006113",
    ]
    # The second code is on line 5, after two empty rows, the header and the first code.
    with pytest.raises(InputError, match=r"line 5, .*rounded"):
        read_from_excel(253669010, 11924511000006113)


def test_cp1252_text_in_type_column_is_accepted(parse_codes):
    """The reader inspects the "type" column, so it must tolerate Windows-1252 text there."""
    text = "code,coding_system,type\nI21.9,ICD10 codes,Ménière’s\n"
    assert parse_codes(text, "cp1252") == ["I219"]


def test_icd10_codes_are_normalised(parse_codes):
    """Codes are upper-cased, stripped of punctuation, cut to 4 characters and deduplicated.

    A trailing X, as in I64X, is only padding, so it is removed too.
    """
    text = "icd10\nI64\nI64X\ni64.x\nI21.9\nI219\nX59\nG46.3*\nI25.10\n"
    assert parse_codes(text) == ["I64", "I219", "X59", "G463", "I251"]


def test_trailing_zeros_are_rejected_only_if_all_long_codes_have_them(parse_codes):
    """A spreadsheet replaces digits after the 15th with zeros, as in these five 17-digit codes.

    Adding one long code that does not end in zeros shows that the file was not rounded.
    """
    rounded_text = "medcodeid\n253669010\n" + "".join(f"1192451100000{n}100\n" for n in range(5))
    with pytest.raises(InputError, match=r"line 3, column medcodeid: .*zeros.*rounded"):
        parse_codes(rounded_text)
    assert len(parse_codes(rounded_text + "11924511000006113\n")) == 7


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("term,category\na,b\n", {}, "no header.*code column"),
        ("medcodeid\n", {}, "medcodeid.*no codes"),
        ("medcodeid\n123456789\nasthma\n", {}, "line 3.*asthma.*digits"),
        ("icd10\nI20-I25\n", {}, "I20-I25.*single ICD-10"),
        ("icd10\nI20 I25\n", {}, "I20 I25.*single ICD-10"),
        ("readcode,n\nG573.00,4\nTotal,4\n", {}, "line 3.*Total.*Read code"),
        ("readcode\nG573.00 G573000\n", {}, "G573000.*single Read code"),
        ("medcodeid\n123456789\n", {"column": "other"}, "no column other"),
        ("medcodeid,kind\n123456789,a\n", {"where": {"kind": "b"}}, "no codes.*filter"),
        ("code\n462\n1758\n", {"system": "medcodeid"}, "CPRD GOLD"),
    ],
)
def test_invalid_codelist_raises_input_error(parse_codes, text, options, message):
    with pytest.raises(InputError, match=message):
        parse_codes(text, **options)


def test_command_prints_only_codes(run_chariot, tmp_path):
    """The "x" that marks a code as text is stripped. A filter that matches no row is an error."""
    (path := tmp_path / "list.csv").write_text("mine,kind\nx123456789,a\n987654321,b\n")
    assert run_chariot("codelist", path, "--column", "mine").stdout == "123456789\n987654321\n"
    result = run_chariot("codelist", path, "--column", "mine", "--where", "kind=c")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr


def test_command_warns_about_blank_rows_and_rounded_codes(run_chariot, tmp_path):
    """Line 2 has no code. Line 3 has a 17-digit code ending in 00, as after Excel's rounding."""
    (path := tmp_path / "list.csv").write_text("medcodeid,term\n,a\n11924511000006100,b\n")
    stderr = run_chariot("codelist", path).stderr
    assert "1 rows with no code" in stderr
    assert re.search("line 3: .*rounded", stderr)
