"""A small OMOP vocabulary: standard concepts with fixed IDs, and the generator's own codes."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from chariot.synthetic.days import date_to_caltime
from chariot.synthetic.delivery.vocabulary import list_dmd_codes, list_snomed_codes, read_dictionary
from chariot.synthetic.keyed_random import Array
from chariot.synthetic.omop.schema import build_cdm_table

# These standard concepts have the same IDs in every OMOP database.
MALE, FEMALE = 8507, 8532
INPATIENT = 9201
PRIMARY_DIAGNOSIS, SECONDARY_DIAGNOSIS = 32902, 32908

RACES = {  # keyed by HES ethnicity label
    "White": 8527,
    "Indian": 38003574,
    "Pakistani": 38003589,
    "Bangladesi": 38003575,
    "Chinese": 38003579,
    "Oth_Asian": 8515,
    "Bl_Afric": 38003600,
    "Bl_Carib": 38003609,
    "Bl_Other": 38003598,
    "Other": 8522,
    "Mixed": 8522,
    "Unknown": 0,
}
UNITS = {  # id, UCUM code and name
    "mmHg": (8876, "mm[Hg]", "millimeter mercury column"),
    "kg": (9529, "kg", "kilogram"),
    "cm": (8582, "cm", "centimeter"),
    "m": (9546, "m", "meter"),
    "lb": (8739, "[lb_us]", "pound (US)"),
    "inch": (9330, "[in_us]", "inch (US)"),
    "kg/m2": (9531, "kg/m2", "kilogram per square meter"),
    "mmol/L": (8753, "mmol/L", "millimole per liter"),
    "mg/dL": (8840, "mg/dL", "milligram per deciliter"),
    "umol/L": (8749, "umol/L", "micromole per liter"),
    "mmol/mol": (9579, "mmol/mol", "millimole per mole"),
    "%": (8554, "%", "percent"),
    "ratio": (8523, "{ratio}", "ratio"),
}

# Id, code and name, by domain and vocabulary.
FIXED_CONCEPTS = {
    ("Metadata", "None"): [(0, "No matching concept", "No matching concept")],
    ("Gender", "Gender"): [(MALE, "M", "MALE"), (FEMALE, "F", "FEMALE")],
    ("Visit", "Visit"): [(INPATIENT, "IP", "Inpatient Visit")],
    ("Condition Status", "Condition Status"): [
        (PRIMARY_DIAGNOSIS, "primary", "Primary diagnosis"),
        (SECONDARY_DIAGNOSIS, "secondary", "Secondary diagnosis"),
    ],
    ("Race", "Race"): [
        (RACES["White"], "5", "White"),
        (RACES["Indian"], "2.01", "Asian Indian"),
        (RACES["Pakistani"], "2.16", "Pakistani"),
        (RACES["Bangladesi"], "2.02", "Bangladeshi"),
        (RACES["Chinese"], "2.06", "Chinese"),
        (RACES["Oth_Asian"], "2", "Asian"),
        (RACES["Bl_Afric"], "3.03", "African"),
        (RACES["Bl_Carib"], "3.12", "West Indian"),
        (RACES["Bl_Other"], "3.01", "Black"),
        (RACES["Other"], "9", "Other Race"),
    ],
    ("Unit", "UCUM"): list(UNITS.values()),
}

FIRST_LOCAL_CONCEPT_ID = 2_000_000_001  # OMOP leaves the ids above two billion for local use
EDINBURGH_LOINC = "99046-5"
CONCEPT_CLASSES = {
    "Condition": "Clinical Finding",
    "Measurement": "Observable Entity",
    "Observation": "Clinical Finding",
    "Procedure": "Procedure",
}
VALIDITY_DATES = {
    "valid_start_date": date_to_caltime("1970-01-01"),
    "valid_end_date": date_to_caltime("2099-12-31"),
}


class Concept(NamedTuple):
    concept_id: int
    concept_name: str
    domain_id: str
    vocabulary_id: str
    concept_class_id: str
    concept_code: str


class Crosswalk:
    """Mapping from the generator's codes to (standard, source) concept IDs."""

    def __init__(self, concepts: dict[str, tuple[int, int]] | dict[int, tuple[int, int]]) -> None:
        """Store (standard, source) concept IDs by code, sorted for binary search."""
        codes, pairs = zip(*sorted(concepts.items()), strict=True)
        self._codes = np.array(codes)
        self._pairs = np.array(pairs)

    def __getitem__(self, codes: Array) -> tuple[Array, Array]:
        """Return the standard and source concept IDs of `codes`; both are 0 for an unknown code."""
        index = np.searchsorted(self._codes, codes).clip(max=len(self._codes) - 1)
        is_known = self._codes[index] == codes
        standard, source = self._pairs[index].T * is_known
        return standard, source


class SyntheticVocabulary:
    """OMOP concepts and relationships for all of the generator's codes, in any cohort."""

    def __init__(self) -> None:
        """Create the concepts with fixed OMOP IDs, then the medical, ICD-10 and drug concepts."""
        self._concepts: dict[tuple[str, str], Concept] = {}
        self._maps_to: dict[int, int] = {}  # the ID of each concept's standard concept
        self._ingredient_drug_pairs: list[tuple[int, int]] = []
        for (domain, vocabulary), concepts in FIXED_CONCEPTS.items():
            for concept_id, code, name in concepts:
                self._concepts[vocabulary, code] = Concept(
                    concept_id, name, domain, vocabulary, concept_class_id=domain, concept_code=code
                )
                if concept_id:  # all are standard, except 0, OMOP's "no matching concept"
                    self._maps_to[concept_id] = concept_id
        # OMOP's "type" of a record is its provenance, here an electronic health record (EHR).
        self.record_type = self._add_standard_concept(
            vocabulary="Type Concept",
            code="EHR",
            name="EHR",
            domain="Type Concept",
            concept_class="Type Concept",
        )
        self.medical = self._build_medical_crosswalk()
        self.icd10 = self._build_icd10_crosswalk()
        self.products = self._build_product_crosswalk()

    def list_domain_concepts(self, domain: str) -> list[int]:
        """Return the IDs of the concepts in an OMOP `domain`, such as "Condition"."""
        return [row.concept_id for row in self._concepts.values() if row.domain_id == domain]

    def build_tables(self) -> dict[str, pa.Table]:
        """Return the tables `concept`, `concept_relationship` and `concept_ancestor`, by name."""
        columns = map(np.array, zip(*self._concepts.values(), strict=True))
        concept = dict(zip(Concept._fields, columns, strict=True))
        source, target = np.array(list(self._maps_to.items())).T
        # In OMOP, a standard concept maps to itself and is flagged "S".
        standard = source[source == target]
        flag = np.where(np.isin(concept["concept_id"], standard), "S", np.array(None))
        # Each standard concept is its own ancestor. An ingredient is an ancestor of its drugs.
        self_pairs = np.column_stack([standard, standard])
        ancestor, descendant = np.vstack([self_pairs, self._ingredient_drug_pairs]).T
        separation = 1 * (ancestor != descendant)
        tables = {
            "concept": {**concept, "standard_concept": flag, **VALIDITY_DATES},
            "concept_relationship": {
                "concept_id_1": np.append(source, target),
                "concept_id_2": np.append(target, source),
                "relationship_id": np.repeat(["Maps to", "Mapped from"], len(source)),
                **VALIDITY_DATES,
            },
            "concept_ancestor": {
                "ancestor_concept_id": ancestor,
                "descendant_concept_id": descendant,
                "min_levels_of_separation": separation,
                "max_levels_of_separation": separation,
            },
        }
        return {name: build_cdm_table(name, fields) for name, fields in tables.items()}

    def _add_concept(
        self, vocabulary: str, code: str, name: str, domain: str, concept_class: str
    ) -> int:
        """Return the concept ID of (`vocabulary`, `code`), creating the concept if it is new."""
        concept = Concept(
            FIRST_LOCAL_CONCEPT_ID + len(self._concepts),
            name,
            domain,
            vocabulary,
            concept_class,
            code,
        )
        return self._concepts.setdefault((vocabulary, code), concept).concept_id

    def _add_standard_concept(
        self, vocabulary: str, code: str, name: str, domain: str, concept_class: str
    ) -> int:
        """Add a standard concept, which maps to itself, and return its ID."""
        concept_id = self._add_concept(vocabulary, code, name, domain, concept_class)
        self._maps_to[concept_id] = concept_id
        return concept_id

    def _build_medical_crosswalk(self) -> Crosswalk:
        """Map Aurum medical codes to SNOMED or LOINC standard concepts and Read source concepts."""
        entries = read_dictionary("medical.tsv")
        concepts = {}
        columns = (entries[name] for name in ("id", "kind", "read", "domain", "term"))
        for code, kind, read_code, domain, term, snomed in zip(
            *columns, list_snomed_codes(), strict=True
        ):
            if kind == "edinburgh_score":  # a questionnaire score, so it is coded in LOINC
                standard = self._add_standard_concept(
                    "LOINC", EDINBURGH_LOINC, term, domain, "Survey"
                )
            else:
                standard = self._add_standard_concept(
                    "SNOMED", snomed, term, domain, CONCEPT_CLASSES[domain]
                )
            source = 0  # OMOP's ID for "no matching concept"
            if read_code:
                source = self._add_concept("Read", read_code, term, domain, concept_class="Read")
                self._maps_to[source] = standard
            concepts[code] = (standard, source)
        return Crosswalk(concepts)

    def _build_icd10_crosswalk(self) -> Crosswalk:
        """Map ICD-10 codes to SNOMED standard concepts and ICD-10 source concepts."""
        with Path(__file__).with_name("icd10.tsv").open(encoding="utf-8") as file:
            _, *rows = csv.reader(file, delimiter="\t")
        concepts = {}
        for serial, (code, known_snomed, term) in enumerate(rows):
            # Invent a SNOMED code if the file gives none.
            snomed = known_snomed or str(991_000_000 + serial)
            standard = self._add_standard_concept(
                "SNOMED", snomed, term, "Condition", CONCEPT_CLASSES["Condition"]
            )
            source = self._add_concept("ICD10", code, term, "Condition", "ICD10 code")
            self._maps_to[source] = standard
            concepts[code] = (standard, source)
        return Crosswalk(concepts)

    def _build_product_crosswalk(self) -> Crosswalk:
        """Map CPRD Aurum drug codes to OMOP standard (RxNorm) and source (NHS dm+d) concepts."""
        entries = read_dictionary("products.tsv")
        concepts = {}
        columns = (entries[name] for name in ("id", "term", "rxnorm"))
        dmd_codes = list_dmd_codes().astype(str)
        for code, term, rxnorm_name, dmd_code in zip(*columns, dmd_codes, strict=True):
            domain = "Drug" if rxnorm_name else "Device"
            # VMP (virtual medicinal product) is dm+d's class for a generic product.
            source = self._add_concept("dm+d", dmd_code, term, domain, concept_class="VMP")
            standard = 0  # devices, such as bandages, have no standard drug concept
            if rxnorm_name:
                standard = self._add_drug_concept(rxnorm_name, "Clinical Drug")
                self._maps_to[source] = standard
                # "Aspirin 75 MG / Bisoprolol 5 MG Oral Capsule" gives Aspirin and Bisoprolol.
                ingredients = (part.split()[0] for part in rxnorm_name.split(" / "))
                self._ingredient_drug_pairs += [
                    (self._add_drug_concept(name, "Ingredient"), standard) for name in ingredients
                ]
            concepts[code] = (standard, source)
        return Crosswalk(concepts)

    def _add_drug_concept(self, name: str, concept_class: str) -> int:
        """Add a standard concept for the drug product or ingredient `name`, and return its ID."""
        return self._add_standard_concept(
            "RxNorm Extension", name.replace(" ", ""), name, "Drug", concept_class
        )
