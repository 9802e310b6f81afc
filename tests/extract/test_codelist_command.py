"""Tests of `chariot codelist NAME`, which prints the codes that a definition matches."""

import re

import pytest
from extract.aurum_builder import write_rows


@pytest.fixture
def study_directory(tmp_path):
    """A study directory whose only data file is a CPRD medical code dictionary in lookups/.

    The stroke row is duplicated, to test that its code is printed only once.
    """
    (tmp_path / "lookups").mkdir()
    (tmp_path / "codelists").mkdir()
    rows = [
        ["MedCodeId", "Term", "CleansedReadCode", "SnomedCTConceptId"],
        [100, "A stroke", None, 422504002],
        [100, "A stroke", None, 422504002],
        [20, "A bleed", "G61..00", None],
        [3, "Gout", "C34..00", None],
    ]
    write_rows(tmp_path / "lookups" / "CPRDAurumMedical.txt", rows)
    return tmp_path


@pytest.fixture
def run_codelist(run_chariot, study_directory):
    """A function that runs `chariot codelist` with the given arguments in `study_directory`."""
    return lambda *arguments: run_chariot("codelist", *arguments, cwd=study_directory)


def test_codes_go_to_stdout_and_summary_to_stderr(run_codelist):
    """The test dictionary has a brain haemorrhage (code 20) and a stroke (code 100).

    The built-in codelist edh_exclusion covers both, and edh_cvd covers only the stroke.
    """
    result = run_codelist("edh_exclusion", "--dictionary", "lookups")
    assert result.stdout == "20\n100\n"
    assert "2 codes in CPRDAurumMedical.txt" in result.stderr
    assert "no clinical review" in result.stderr
    assert run_codelist("edh_cvd", "--dictionary", ".", "--terms").stdout == "100\tA stroke\n"


def test_no_match_gives_empty_stdout(run_codelist):
    """The test dictionary has no code for atrial fibrillation (the codelist edh_af)."""
    result = run_codelist("edh_af", "--dictionary", "lookups")
    assert (result.returncode, result.stdout) == (0, "")
    assert "0 codes" in result.stderr


def test_product_codelist_prints_matching_terms(run_chariot, delivery):
    """The antihypertensive codelist combines two drug codelists, so it matches both products.

    The test dictionary in `delivery` has one product per codelist, named after that codelist.
    """
    result = run_chariot("codelist", "uom_antihypertensives", "--dictionary", delivery, "--terms")
    terms = {line.split("\t")[1] for line in result.stdout.splitlines()}
    assert terms == {"antihypertensives_without_arbs", "angiotensin_receptor_blockers"}


def test_icd10_needs_no_dictionary(run_codelist):
    """Each line has a code, a tab and a note. I21 includes its subcodes, whereas I62 does not."""
    lines = run_codelist("uom_exclusion_icd", "--terms").stdout.splitlines()
    assert {"I21\twith its children", "I62\t", "I629\t"} <= set(lines)


def test_study_definitions_override_builtin_definitions(run_codelist, run_chariot, study_directory):
    """Redefining the codelist edh_cvd also changes edh_exclusion, which includes it.

    The output has CPRD code ids. The new edh_cvd selects id 3 (gout) by its Read code, C34, and
    lists id 7 directly. edh_exclusion also has id 20 (a bleed) of its own.
    """
    (study_directory / "codelists" / "mine.yaml").write_text("edh_cvd: {read: C34, medcodeids: 7}")
    result = run_codelist("edh_exclusion", "--dictionary", "lookups", "--terms")
    assert result.stdout == "3\tGout\n7\t(not in the dictionary)\n20\tA bleed\n"
    assert "definition in mine.yaml" in result.stderr
    # The definitions are also found in another directory, if the configuration names it.
    (study_directory / "codelists").rename(study_directory / "moved")
    (study_directory / "config").mkdir()
    (study_directory / "config" / "config.yaml").write_text(
        "extraction: {codelists: {definitions: moved}}"
    )
    assert (
        run_chariot(
            "codelist", "edh_cvd", "--dictionary", study_directory, "--directory", study_directory
        ).stdout
        == "3\n7\n"
    )


def test_existing_file_overrides_definition_unless_dictionary_is_given(
    run_codelist, study_directory
):
    """ "stroke" names both a file and a built-in definition, which matches codes 20 and 100."""
    (study_directory / "stroke").write_text("medcodeid\n123456789")
    assert run_codelist("stroke").stdout == "123456789\n"
    assert run_codelist("stroke", "--dictionary", "lookups").stdout == "20\n100\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ckd", "edh_ckd or ckd45"),
        ("edh_cdv --dictionary lookups", "edh_cdv.*edh_cvd"),
        ("zzz", "zzz.*definitions.*ah_blood_cancer"),
        ("edh_af", "medical dictionary.*--dictionary"),
        ("edh_af --dictionary nowhere", "--dictionary: nowhere.*directory"),
        ("edh_af --directory nowhere", "--directory: .*nowhere.*directory"),
        ("uom_statins --dictionary lookups", "lookups.*product dictionary"),
        ("edh_af --terms --column code", "--column.*combined.*--terms"),
        ("codelists/mine.yaml --terms", "mine.yaml is a file.*--terms"),
        ("loop", "loop includes itself"),
        ("broken", "broken includes missing"),
        ("mixed --dictionary lookups", "mixed.*different kinds"),
    ],
)
def test_invalid_arguments_print_error_without_traceback(
    run_codelist, study_directory, arguments, message
):
    """Each error message matches the regular expression `message`.

    The first three cases are unknown codelist names, for which the error suggests valid ones. The
    last three are invalid definitions in mine.yaml; "mixed" combines two coding systems.
    """
    (study_directory / "codelists" / "mine.yaml").write_text(
        "loop: {includes: loop}\nbroken: {includes: missing}\nmixed: {includes: stroke stroke_icd}"
    )
    result = run_codelist(*arguments.split())
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(message, result.stderr)
    assert "Traceback" not in result.stderr
