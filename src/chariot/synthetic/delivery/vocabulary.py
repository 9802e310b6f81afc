"""Invented Aurum codes, with dictionaries that tie them to real Read codes and drug names."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from chariot.study.synthetic import DeliveryFormat, Region
from chariot.synthetic.delivery.files import Columns, TextDialect, order_columns
from chariot.synthetic.keyed_random import Array, KeyedRandom

DictionaryName = Literal["medical.tsv", "products.tsv"]

EDINBURGH_SCORE_IDS = (408859014, 11924511000006113)  # real, since codelists select them by ID
MEDICAL_COLUMNS = {
    2021: "MedCodeId Term OriginalReadCode CleansedReadCode",
    2024: "MedCodeId Observations OriginalReadCode CleansedReadCode Term",
}
QUOTED_TERMS = ('"Morning after" pills given', 'Wound 2" long', "Seen in clinic\\")

OLDER_REGIONS = get_args(Region)
NEWER_REGIONS = (*OLDER_REGIONS[:6], "London", "South East", "South West")
REGION_LOOKUPS = {
    2021: [*OLDER_REGIONS, "Northern Ireland", "Scotland", "Wales"],
    2024: [*NEWER_REGIONS, "Wales", "Scotland", "Northern Ireland"],
}
UNIT_IDS = {
    "cm": 122,
    "kg": 156,
    "kg/m2": 157,
    "m": 173,
    "mmHg": 216,
    "mmol/L": 218,
    "stone": 1691,
    "%": 1,
    "mmol/mol": 220,
}


@cache
def read_dictionary(dictionary: DictionaryName) -> dict[str, Array]:
    """Read a bundled code dictionary as columns, adding a reproducible synthetic `id` column."""
    with Path(__file__).with_name(dictionary).open(encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter="\t")
    entries: dict[str, Array] = dict(zip(header, np.array(rows).T, strict=True))
    rng = KeyedRandom.from_seed(seed=0, kind=dictionary, serial_numbers=np.arange(len(rows)))
    # IDs have 9 to 18 digits, like real ones. Each is drawn from [min_id, 10 * min_id).
    min_id = 10 ** rng.choose_from("digits", [8, 9, 14, 15, 16, 17])
    non_negative_draws = (rng.random_bits("id") >> np.uint64(1)).view(np.int64)
    ids = min_id + non_negative_draws % (9 * min_id)
    # The Edinburgh depression score keeps its real IDs, because a codelist selects it by ID.
    np.place(ids, entries["kind"] == "edinburgh_score", EDINBURGH_SCORE_IDS)
    return entries | {"id": ids}


def get_codes(dictionary: DictionaryName, kind: str) -> Array:
    """Return the IDs of the dictionary entries of `kind`, such as "sbp" or "statin"."""
    entries = read_dictionary(dictionary)
    return entries["id"][entries["kind"] == kind]


def list_snomed_codes() -> Array:
    """Return the SNOMED code of each medical entry, or a synthetic code if it has none."""
    snomed_codes = read_dictionary("medical.tsv")["concept"]
    arbitrary_first_code = 990_000_000
    synthetic_codes = (arbitrary_first_code + np.arange(len(snomed_codes))).astype(str)
    return np.where(snomed_codes == "", synthetic_codes, snomed_codes)


def list_dmd_codes() -> Array:
    """Return an invented dm+d (NHS drug dictionary) code for each drug product."""
    arbitrary_first_code = 770_000_000
    return arbitrary_first_code + np.arange(len(read_dictionary("products.tsv")["id"]))


def list_lookup_regions(delivery: DeliveryFormat) -> list[str]:
    """Return the region names for CPRD's Region lookup file, in order of ID from 1.

    `delivery.layout` is the year of CPRD's file format. The deliberate anomaly
    `traps.renumbered_regions` reverses the order.
    """
    names = REGION_LOOKUPS[delivery.layout]
    return names[::-1] if delivery.traps.renumbered_regions else names


def iter_reference_files(delivery: DeliveryFormat) -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and content of each simulated CPRD dictionary and lookup file.

    `delivery.layout` is the year of CPRD's file format. `delivery.traps` has switches for
    deliberate data errors, which test the extraction.
    """
    for name, columns in (
        ("Medical", _build_medical_dictionary(delivery)),
        ("Product", _build_product_dictionary(delivery)),
    ):
        # The name starts with a year and month, and EMIS is the practices' software.
        file = f"{delivery.layout}06_EMIS{name}Dictionary.txt"
        text = TextDialect().format_file(columns).decode().encode("latin-1")
        yield f"Lookups/{file.lower() if delivery.layout == 2021 else file}", text
    lookups = {
        "Gender": dict(enumerate("MFIU", start=1)),  # male, female, indeterminate, unknown
        "PatientType": {3: "Regular"},
        "NumUnit": {number: unit for unit, number in UNIT_IDS.items()},
        "Region": dict(enumerate(list_lookup_regions(delivery), start=1)),
    }
    if delivery.traps.no_region_lookup:
        del lookups["Region"]
    for name, lookup in lookups.items():
        ids, descriptions = map(np.array, zip(*lookup.items(), strict=True))
        columns = {f"{name.lower()}id": ids, "Description": descriptions}
        yield f"Lookups/{name}.txt", TextDialect().format_file(columns)
    if delivery.traps.spreadsheet_codelist:
        # Corrupt the blood pressure codes as a spreadsheet would, by rounding to "1.23457E+15".
        rounded = "".join(f"{code:.5E}\r\n" for code in get_codes("medical.tsv", "sbp"))
        yield "codelists/edh_sbp_medcodeid.csv", f"medcodeid\r\n{rounded}".encode()


def _build_medical_dictionary(delivery: DeliveryFormat) -> Columns:
    """Build CPRD's dictionary of medical codes.

    `traps` enables deliberate data anomalies:

    - `dictionary_drift` omits one code that the records use, for the Edinburgh depression score.
    - `unresolved_codelist` omits the lupus ("sle") codes.
    - `quotes_and_backslashes` puts those characters in the terms of some unused codes.
    """
    traps = delivery.traps
    entries = read_dictionary("medical.tsv")
    is_omitted_score = (entries["id"] == EDINBURGH_SCORE_IDS[-1]) & traps.dictionary_drift
    is_omitted_lupus = (entries["kind"] == "sle") & traps.unresolved_codelist
    mask = ~(is_omitted_score | is_omitted_lupus)
    ids, read_codes, term = (entries[name][mask] for name in ("id", "read", "term"))
    if traps.quotes_and_backslashes:
        irrelevant_rows = np.flatnonzero(entries["kind"][mask] == "irrelevant")
        term[irrelevant_rows[-len(QUOTED_TERMS) :]] = QUOTED_TERMS
    serial = np.arange(len(ids))
    # The original Read code is the first five characters, without the dots that pad them. An entry
    # with no Read code gets a local code ("^ESCT...") in the style of the practices' EMIS software.
    original = [code[:5].rstrip(".") or f"^ESCT{n:06}" for n, code in enumerate(read_codes)]
    # The constants 1000, 880,000,000 and 32 are arbitrary placeholders.
    columns = {
        "MedCodeId": ids,
        "Observations": "1000",
        "Term": term,
        "OriginalReadCode": np.array(original),
        "CleansedReadCode": read_codes,
        "SnomedCTConceptId": list_snomed_codes()[mask],
        "SnomedCTDescriptionId": 880_000_000 + serial,
        "EmisCodeCategoryId": "32",
    }
    common_columns = "SnomedCTConceptId SnomedCTDescriptionId Release EmisCodeCategoryId"
    return order_columns(f"{MEDICAL_COLUMNS[delivery.layout]} {common_columns}", columns)


def _build_product_dictionary(delivery: DeliveryFormat) -> Columns:
    """Build CPRD's dictionary of drug products, with the columns of the 2021 or 2024 file layout.

    `traps.dictionary_drift` is a switch for a deliberate data anomaly: it adds 1000 to each dm+d
    (NHS drug dictionary) ID. The values of the constant columns are placeholders.
    """
    entries = read_dictionary("products.tsv")
    return {
        "ProdCodeId": entries["id"],
        "dmdid": list_dmd_codes() + 1000 * delivery.traps.dictionary_drift,
        "Term from EMIS": entries["term"],
        "ProductName": np.where(entries["substance"] == "", "", entries["term"]),
        "Formulation": "",
        "RouteOfAdministration": entries["route"],
        "DrugSubstanceName": entries["substance"],
        "SubstanceStrength": "",
        "BNFChapter": entries["chapter"],
        **({"Release": ""} if delivery.layout == 2021 else {"DrugIssues": "1000"}),
    }
