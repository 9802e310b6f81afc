"""File name patterns and column definitions of the Aurum tables."""

import re
from dataclasses import dataclass
from typing import Literal

ColumnType = Literal["id", "integer", "number", "date", "text", "icd10"]


@dataclass(frozen=True)
class AurumColumn:
    """The type and accepted headers of one column of an Aurum file."""

    type: ColumnType
    headers: str  # space-separated, lower-case names used by different releases
    is_optional: bool = False


PATID = {"patid": AurumColumn("id", "patid")}

COLUMNS: dict[str, dict[str, AurumColumn]] = {
    "patient": {
        **PATID,
        "pracid": AurumColumn("integer", "pracid"),
        "gender": AurumColumn("integer", "gender"),
        "yob": AurumColumn("integer", "yob"),
        "acceptable": AurumColumn("integer", "acceptable"),
        "regstartdate": AurumColumn("date", "regstartdate"),
        "regenddate": AurumColumn("date", "regenddate"),
        "emis_ddate": AurumColumn("date", "emis_ddate"),
        "cprd_ddate": AurumColumn("date", "cprd_ddate"),
    },
    "practice": {
        "pracid": AurumColumn("integer", "pracid"),
        "lcd": AurumColumn("date", "lcd"),
        "region": AurumColumn("integer", "region"),
    },
    "observation": {
        **PATID,
        "id": AurumColumn("id", "obsid"),
        "date": AurumColumn("date", "obsdate"),
        "code": AurumColumn("id", "medcodeid"),
        "value": AurumColumn("number", "value"),
        "unit": AurumColumn("integer", "numunitid"),
    },
    "drugissue": {
        **PATID,
        "id": AurumColumn("id", "issueid"),
        "date": AurumColumn("date", "issuedate"),
        "code": AurumColumn("id", "prodcodeid"),
    },
    "eligibility": {
        **PATID,
        "hospital_linked": AurumColumn("integer", "hes_apc_e hes_e"),
        "death_linked": AurumColumn("integer", "ons_death_e death_e"),
        "area_linked": AurumColumn("integer", "lsoa_e"),
    },
    "hospital": {
        **PATID,
        "id": AurumColumn("text", "spno", is_optional=True),
        "date": AurumColumn("date", "admidate"),
        "code": AurumColumn("icd10", "icd_primary icd"),
    },
    "hospital_patient": {**PATID, "ethnicity": AurumColumn("text", "gen_ethnicity")},
    "death_record": {
        **PATID,
        "died": AurumColumn("date", "dod reg_date_of_death"),
        "registered": AurumColumn("date", "dor reg_date", is_optional=True),
        "code": AurumColumn("icd10", "cause s_underlying_cod_icd10"),
    },
    "deprivation": {  # at least one of the three is needed
        **PATID,
        **{
            f"of_{scale}": AurumColumn(
                "integer", f"e2019_imd_{scale} imd2015_{scale}", is_optional=True
            )
            for scale in (20, 10, 5)
        },
    },
    "medical_dictionary": {
        "code": AurumColumn("id", "medcodeid"),
        "term": AurumColumn("text", "term"),
        "read": AurumColumn("text", "cleansedreadcode"),
        "concept": AurumColumn("text", "snomedctconceptid"),
        "loinc": AurumColumn("text", "loinc", is_optional=True),  # Aurum has none
    },
    "product_dictionary": {
        "code": AurumColumn("id", "prodcodeid"),
        "term": AurumColumn("text", "termfromemis"),
        "concept": AurumColumn("text", "dmdid"),
        "substance": AurumColumn("text", "drugsubstancename"),
        "route": AurumColumn("text", "routeofadministration"),
        "formulation": AurumColumn("text", "formulation", is_optional=True),
    },
}

PRIMARY_CARE_TABLES = ("patient", "practice", "observation", "drugissue")

# The file name of one part of a primary care table. Downloads may add a prefix such as "1.".
PART_NAME_PATTERN = re.compile(
    r"(?:\d+\.)?(?P<series>.*)_extract_(?P<table>[a-z]+)_(?P<number>\d+)"
)

# For each table: a file name pattern, and an example name for messages.
LINKED_TABLES = {
    "eligibility": (r"eligibility", "Aurum_enhanced_eligibility_January_2022.txt"),
    "hospital": (r"hes_primary_diag_hosp", "hes_primary_diag_hosp_*.txt"),
    "hospital_patient": (r"hes_patient", "hes_patient_*.txt"),
    "death_record": (r"death_patient", "death_patient_*.txt"),
    "deprivation": (r"patient_(20\d\d_imd|imd_?20\d\d|imd_?composite)", "patient_2019_imd_*.txt"),
}
# Replaces the hospital entry if extraction.hospital_diagnoses is "any".
ALL_DIAGNOSES_PATTERN = (
    r"hes_diagnosis_hosp",
    "hes_diagnosis_hosp_*.txt",
)
LOOKUP_TABLES = {
    "medical_dictionary": (r"(emismedicaldictionary|cprdaurummedical)", "*MedicalDictionary.txt"),
    "product_dictionary": (r"(emisproductdictionary|cprdaurumproduct)", "*ProductDictionary.txt"),
    "region": (r"^region$", "Region.txt"),
}

# The tables that grow with the number of patients.
PATIENT_LEVEL_TABLES = tuple(table for table, columns in COLUMNS.items() if "patid" in columns)

_NORTH_AND_MIDLANDS = (
    "North East",
    "North West",
    "Yorkshire and The Humber",
    "East Midlands",
    "West Midlands",
    "East of England",
)
REGIONS = {  # numbered from 1
    "older": (
        *_NORTH_AND_MIDLANDS,
        *("South West", "South Central", "London", "South East Coast"),
        *("Northern Ireland", "Scotland", "Wales"),
    ),
    "newer": (
        *_NORTH_AND_MIDLANDS,
        *("London", "South East", "South West", "Wales", "Scotland", "Northern Ireland"),
    ),
}
