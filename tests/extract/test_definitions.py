"""Tests of the built-in codelist definitions: rules that select codes from a code dictionary."""

import csv
import re
from functools import cache
from itertools import combinations

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

from chariot.errors import InputError
from chariot.extract.codelists.definitions import (
    build_medical_query,
    build_product_query,
    read_definitions,
)
from chariot.extract.sources.aurum.reader import build_schema
from chariot.files import RESOURCE_DIRECTORY

BUILTIN_DEFINITIONS = read_definitions(RESOURCE_DIRECTORY / "codelists")
ETHNICITY_CODELISTS = [
    name for name, definition in BUILTIN_DEFINITIONS.items() if definition.path.stem == "ethnicity"
]
SMOKING_CODELISTS = [name for name in BUILTIN_DEFINITIONS if name.startswith("edh_smoking_")]
MEASUREMENT_CODELISTS = [
    name
    for name, definition in BUILTIN_DEFINITIONS.items()
    if definition.path.stem == "measurements"
]
DISJOINT_CODELISTS = {
    "ethnicity": ETHNICITY_CODELISTS,
    "smoking": SMOKING_CODELISTS,
    "diabetes": ["edh_t1dia", "edh_t2dia"],
    "measurements": MEASUREMENT_CODELISTS,
}
DICTIONARY_COLUMNS = {
    "MedCodeId": "code",
    "ProdCodeId": "code",
    "Observations": "records",
    "DrugIssues": "records",
    "Term": "term",
    "Term from EMIS": "term",
    "CleansedReadCode": "read",
    "SnomedCTConceptId": "concept",
    "DrugSubstanceName": "substance",
    "RouteOfAdministration": "route",
    "Formulation": "formulation",
}


def build_code_matcher(medical=(), products=()):
    """Return a function that gives the codes that a named built-in definition selects.

    `medical` and `products` are the rows (dicts) of the clinical and drug dictionaries to search.
    """
    database = duckdb.connect()
    for table, rows in [("medical_dictionary", medical), ("product_dictionary", products)]:
        schema = pa.schema((name, pa.string()) for name in build_schema(table).names)
        database.register(table, pa.Table.from_pylist(list(rows), schema))

    @cache
    def match_codes(name):
        definition = BUILTIN_DEFINITIONS[name]
        matched_codes = set().union(*map(match_codes, definition.includes))
        # `kind` is empty if the definition only combines others.
        if definition.kind:
            build_query = (
                build_medical_query if definition.kind == "observation" else build_product_query
            )
            matched_codes |= {
                code for (code,) in database.execute(build_query(definition)).fetchall()
            }
        return matched_codes

    return match_codes


@pytest.fixture(scope="module")
def dictionary_entries(reference_directory):
    """The rows of the reference Aurum dictionaries, as (medical, products)."""

    def read_dictionary(name):
        path = reference_directory / "dictionary" / f"CPRDAurum{name}.txt"
        with path.open(encoding="latin-1") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            return [
                {
                    DICTIONARY_COLUMNS[header]: value or None
                    for header, value in row.items()
                    if header in DICTIONARY_COLUMNS
                }
                for row in rows
            ]

    return read_dictionary("Medical"), read_dictionary("Product")


@pytest.fixture(scope="module")
def match_codes(dictionary_entries):
    """A function that gives the codes that a named definition selects in the dictionaries."""
    return build_code_matcher(*dictionary_entries)


@pytest.fixture(scope="module")
def coverage(reference_directory, dictionary_entries, match_codes):
    """Measure how much of each published codelist the corresponding built-in definitions match.

    Returns {definition name: (publisher, code count, matched count, proportion matched)}. If a
    codelist corresponds to several definitions, the first one's name is the key.
    """
    published_lists = pd.read_csv(
        reference_directory / "dictionary" / "published_lists.csv", dtype=str
    )
    medical, products = (
        {entry["code"]: int(entry["records"] or 0) for entry in dictionary}
        for dictionary in dictionary_entries
    )
    coverage_by_codelist = {}
    for (names, source), rows in published_lists.groupby(["definitions", "source"]):
        listed_codes = set(rows.code)
        matched_codes = listed_codes & set().union(*map(match_codes, names.split()))
        record_counts = medical if listed_codes <= medical.keys() else products
        total_count = sum(record_counts[code] for code in listed_codes)
        # Weight each code by its number of patient records, if the dictionary has such counts.
        proportion = (
            sum(record_counts[code] for code in matched_codes) / total_count
            if total_count
            else len(matched_codes) / len(listed_codes)
        )
        coverage_by_codelist[names.split()[0]] = (
            source,
            len(listed_codes),
            len(matched_codes),
            proportion,
        )
    return coverage_by_codelist


def test_definitions_cover_every_published_codelist(coverage):
    """The built-in definitions match at least 98.5% of each of 12 or more published codelists."""
    assert len(coverage) >= 12
    assert {
        name: proportion for name, (*_, proportion) in coverage.items() if proportion < 0.985
    } == {}


def test_documented_coverage_matches_measured_coverage(coverage, dictionary_entries):
    """The manual and README quote how much of each published codelist the definitions match."""
    text = (RESOURCE_DIRECTORY / "docs" / "reference" / "codelists.md").read_text()
    # A table row: source, definition, codes listed, codes matched and percentage matched.
    row_pattern = r"\| (\w+) \| `(\w+)`[^|]*\| ([\d,]+) \| ([\d,]+) \| ([\d.]+%) \|"
    documented = {
        name: (source, *figures) for source, name, *figures in re.findall(row_pattern, text)
    }
    assert documented == {
        name: (source, f"{listed_count:,}", f"{matched_count:,}", f"{proportion:.2%}")
        for name, (source, listed_count, matched_count, proportion) in coverage.items()
    }
    normalized_text = " ".join(text.split())
    medical_entries, product_entries = dictionary_entries
    assert (
        f"{len(medical_entries):,} medical codes and {len(product_entries):,} products"
        in normalized_text
    )
    min_proportion = min(proportion for *_, proportion in coverage.values())
    min_percent = int(1000 * min_proportion) / 10  # rounded down to one decimal
    readme = " ".join((RESOURCE_DIRECTORY / "README.md").read_text().split())
    assert f"at least {min_percent}% of the records of [{len(coverage)} published lists]" in readme


# (codelist, patterns of terms that it must include, patterns of terms that it must exclude)
TERM_CASES = [
    (
        "edh_cvd",
        "^ischaemic stroke$; ^lacunar infarction; ^stented coronary; angioplasty.*stent into cor",
        "cerebral palsy; drop attack; ^suspected; ^FH:; ^aspirin proph; ^intracerebral haem",
    ),
    ("edh_exclusion", "^ischaemic stroke$; ^thalamic haemorrhage", "^subarachnoid; drop attack"),
    ("stroke", "^ischaemic stroke$; ^thalamic haemorrhage", "cerebral palsy; myocardial; ^history"),
    ("myocardial_infarction", r"\bSTEMI", "^mural thrombosis; ^old ; ^history; ^cerebral"),
    ("heart_failure", "^heart failure with reduced", "resolved; without congestive; ^no cardiac"),
    ("peripheral_arterial_disease", "^peripheral arterial disease$", "neurogenic; ^spasm; saddle"),
    ("edh_hypertension", "^malignant hypertension$", "^pulmonary; resolved; gestational"),
    ("edh_af", "^rapid atrial fib", "resolved; excluded; screen; amaurosis"),
    ("edh_ckd", "^chronic kidney disease stage [345]; ^haemodialysis$", "stage [12]; thin basem"),
    ("ckd45", "^chronic kidney disease stage [45]", "stage [123]"),
    ("edh_t1dia", "^type (1|I) diabetes mellitus", "type (2|II) diab; in youth; gestational"),
    ("edh_t2dia", "^type (2|II) diabetes mellitus( with|$)", "metabolic syndrome; reaven; risk"),
    ("edh_smi", "^paranoid schizophrenia; ^bipolar I", "^recurrent depression$; resolved"),
    ("edh_fhcvd", "^FH: Angina in 1st degree female", "^no f; age known; second degree"),
    ("edh_migraine", "^menstrual migraine", "cluster headache; hemicrania"),
    ("edh_ra", "^seropositive rheumatoid", "juvenile; ^rheumatic carditis; ankylosing"),
    ("edh_sle", "^lupus nephritis", "neonatal; discoid; vulgaris"),
    ("ah_copd", "^acute infective exacerbation of chronic obs", "smokers' cough; ^h/o: bronchitis"),
    ("ah_brain_cancer", "^glioblastoma", "peripheral nerve; pleura; frontal (bone|sinus)"),
    ("ah_lung_cancer", "^adenocarcinoma of lung; small cell lung", "mesotheli"),
    ("ah_blood_cancer", "myeloma NOS; ^waldenstrom", "adenolymphoma; myelomalacia; kaposi"),
    ("uom_postnatal_depression", "^postnatal depression$", "neurotic; antenatal"),
    ("hiv", "^hiv infection$", "lupus; exposure to; antibody level"),
    ("alcohol_abuse", "^harmful alcohol use", "non-?alcoholic; substance misuse; hangover"),
    ("edh_indian", "^Asian.*: Indian.*2011 census", "west indian; pakistani"),
    ("edh_black_african", "British: African.*2011 census; ^somali.*census", "white and black"),
    ("edh_caribbean", "^black caribbean$", "white and black; caribbean and white"),
    ("edh_smoking_heavy", "^heavy cigarette smoker", "^ex-"),
    ("edh_sbp", "^standing systolic", "centile; ^maximum; diastolic"),
    ("hba1c", "^haemoglobin a1c level", "target; ^haemoglobin a1 "),
    ("muzambi_hdl", "^plasma fasting HDL", "non.HDL; ratio"),
]


TERM_PATTERN_CASES = [
    (name, pattern, is_included)
    for name, included, excluded in TERM_CASES
    for patterns, is_included in [(included, True), (excluded, False)]
    for pattern in patterns.split("; ")
]


@pytest.mark.parametrize(("name", "pattern", "is_included"), TERM_PATTERN_CASES)
def test_definition_includes_and_excludes_expected_aurum_terms(
    name, pattern, is_included, dictionary_entries, match_codes
):
    """Medical terms matching `pattern` are in the codelist `name` exactly if `is_included`."""
    search = re.compile(pattern, re.IGNORECASE).search
    medical_entries, _ = dictionary_entries
    matches = [entry for entry in medical_entries if search(entry["term"] or "")]
    assert matches, f"no dictionary term matches {pattern}"
    misclassified_terms = [
        entry["term"] for entry in matches if (entry["code"] in match_codes(name)) != is_included
    ]
    assert misclassified_terms == []


def test_ethnicity_codelists_cover_every_2011_census_group(dictionary_entries, match_codes):
    """In the UK's Read coding system, each 2011 census ethnic group has a code such as 9t00."""
    medical_entries, _ = dictionary_entries
    census_codes = {
        entry["code"] for entry in medical_entries if re.match(r"9t\d\w", entry["read"] or "")
    }
    assert len(census_codes) > 50  # guards against a pattern that matches too little
    assert census_codes <= set().union(*map(match_codes, ETHNICITY_CODELISTS))


@pytest.mark.parametrize("names", DISJOINT_CODELISTS.values(), ids=DISJOINT_CODELISTS)
def test_level_codelists_are_disjoint_in_aurum_dictionary(names, match_codes):
    """`names` are mutually exclusive codelists, such as smoking levels, so they share no code."""
    assert [
        pair for pair in combinations(names, 2) if match_codes(pair[0]) & match_codes(pair[1])
    ] == []


@pytest.mark.parametrize("names", DISJOINT_CODELISTS.values(), ids=DISJOINT_CODELISTS)
def test_level_definitions_have_disjoint_concepts_and_read_prefixes(names):
    """`names` are mutually exclusive codelists, such as smoking levels, so no rules may overlap.

    A rule is a SNOMED concept, a LOINC code, or a prefix of Read codes.
    """
    for definition, other in combinations([BUILTIN_DEFINITIONS[name] for name in names], 2):
        assert not {*definition.concepts, *definition.loinc} & {*other.concepts, *other.loinc}
        assert not [prefix for prefix in definition.read if prefix.startswith(other.read)]
        assert not [prefix for prefix in other.read if prefix.startswith(definition.read)]


def test_outcome_includes_infarction_and_exclusion_includes_stroke(match_codes):
    """The codelist edh_cvd is the default outcome, and edh_exclusion the default exclusion."""
    assert match_codes("myocardial_infarction") < match_codes("edh_cvd")
    assert match_codes("stroke") < match_codes("edh_exclusion")


def test_snomed_concepts_have_valid_check_digit():
    """SNOMED CT ids end in a Verhoeff check digit, which detects mistyped or rounded ids."""

    def has_valid_check_digit(number):
        """Permute each digit by its position, and multiply the results in the dihedral group D5."""
        verhoeff_permutation = "1576283094"  # applying it 8 times gives the identity
        checksum = 0
        for index, digit in enumerate(map(int, reversed(number))):
            for _ in range(index % 8):
                digit = int(verhoeff_permutation[digit])
            # The product in D5, whose rotations are 0 to 4 and whose reflections are 5 to 9.
            rotation = (checksum + digit if checksum < 5 else checksum - digit) % 5
            checksum = rotation + 5 * ((checksum < 5) != (digit < 5))
        return checksum == 0

    assert not has_valid_check_digit("22298007")  # the real id 22298006, mistyped
    assert [
        concept
        for definition in BUILTIN_DEFINITIONS.values()
        for concept in definition.concepts
        if not has_valid_check_digit(concept)
    ] == []


@pytest.mark.parametrize(
    ("name", "column", "code"),
    [
        ("edh_cvd", "concept", "22298006"),  # myocardial infarction
        ("edh_cvd", "concept", "53741008"),  # coronary arteriosclerosis
        ("edh_cvd", "concept", "232717009"),  # coronary bypass
        ("heart_failure", "concept", "88805009"),  # chronic congestive
        ("edh_t2dia", "concept", "368581000119106"),  # with neuropathy
        ("ah_copd", "concept", "87433001"),  # emphysema
        ("ah_lung_cancer", "concept", "424132000"),  # non-small cell, stage 1
        ("edh_smoking_light", "concept", "449868002"),  # smokes daily
        ("edh_sbp", "loinc", "8480-6"),
        ("hba1c", "loinc", "4548-4"),
        ("edh_smoking_non", "loinc", "LA18978-9"),
    ],
)
def test_international_codes_match_without_a_read_code(name, column, code):
    """The codelist `name` selects a dictionary entry that has only a SNOMED concept or LOINC code.

    Entry 2 is diastolic blood pressure, which none of these codelists should select.
    """
    entries = [{"code": "1", column: code}, {"code": "2", "loinc": "8462-4"}]
    match_codes = build_code_matcher(entries)
    assert match_codes(name) == {"1"}


def test_every_measurement_has_a_loinc_code():
    assert [name for name in MEASUREMENT_CODELISTS if not BUILTIN_DEFINITIONS[name].loinc] == []


def test_loinc_codes_are_validated_and_not_parsed_as_ranges(tmp_path):
    """A LOINC code needs its hyphen, which must not be read as denoting a range of codes."""
    (path := tmp_path / "mine.yaml").write_text("pulse: {loinc: 8867-4 11-2}")
    pulse = read_definitions(tmp_path)["pulse"]
    assert (pulse.kind, pulse.loinc) == ("observation", ("8867-4", "11-2"))
    path.write_text("pulse: {loinc: 8867}")
    with pytest.raises(InputError, match="pulse: loinc"):
        read_definitions(tmp_path)


@pytest.mark.parametrize(
    ("name", "term", "is_match"),
    [
        ("uom_oral_corticosteroids", "Prednisone 5 MG Oral Tablet", True),
        ("uom_oral_corticosteroids", "hydrocortisone 10 MG/ML Topical Cream", False),
        ("uom_oral_corticosteroids", "triamcinolone acetonide 0.001 MG/MG Oral Paste", False),
        ("uom_oral_corticosteroids", "dexamethasone 4 MG/ML Injectable Solution", False),
        ("uom_oral_corticosteroids", "Fludrocortisone 100microgram tablets", False),
        ("uom_antihypertensives", "chlorthalidone 25 MG Oral Tablet", True),
        ("uom_antihypertensives", "benazepril", True),
        ("uom_antihypertensives", "Co-tenidone 50mg/12.5mg tablets", True),
        ("uom_antihypertensives", "timolol 5 MG/ML Ophthalmic Solution", False),
        ("uom_statins", "simvastatin", True),
        ("uom_statins", "lovastatin 20 MG Oral Tablet", True),
        ("uom_statins", "simvastatin 2% cream", False),
    ],
)
@pytest.mark.parametrize("route", [None, "Route of administration not applicable"])
def test_product_matches_by_name_without_substance_or_route(name, term, is_match, route):
    """With no substance or usable route, the product's name (`term`) alone decides the match."""
    match_codes = build_code_matcher(products=[{"code": "1", "term": term, "route": route}])
    assert bool(match_codes(name)) == is_match
