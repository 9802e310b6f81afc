"""Read OMOP concept sets: a column of concept ids, or an export from an OHDSI tool."""

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chariot.errors import InputError
from chariot.extract.codelists.readers import (
    CODE_HEADERS,
    CodelistRow,
    list_other_keys,
    open_codelist,
    read_filtered_rows,
)
from chariot.extract.codelists.selection_columns import (
    BOOLEAN_STRINGS,
    CONCEPT_SET_OPTIONS,
    DECISION_KEYWORDS,
    OPTION_KEYS,
    find_decision_keys,
    reject_unhandled_selection_columns,
)
from chariot.names import normalize_header
from chariot.study.extraction import CodelistFile

CONCEPT_ID_KEY = "conceptid"
# Headers that identify the set, as a file may contain several. ATLAS uses the header `name` for
# this when the file also has a concept name column.
SET_NAME_PATTERN = re.compile(r"(conceptset(expression)?|codelist)(id|name)?")
MAX_CONCEPT_ID = 2**63 - 1


@dataclass(frozen=True)
class ConceptSetMember:
    """One concept of an OMOP concept set, with its ATLAS options."""

    concept: int
    is_excluded: bool
    with_descendants: bool
    with_mapped: bool
    set_name: str  # an exclusion applies only within its set


def read_concept_set(
    file: CodelistFile, prefer_concept_ids: bool = False
) -> list[ConceptSetMember]:
    """Return the members of an OMOP concept set, or [] if the file is another kind of codelist.

    A file with both concept ids and other codes is read as a concept set only if
    `prefer_concept_ids` is true or its settings select the concept id column.
    """
    if file.path.suffix.lower() == ".json":
        return _read_atlas_json(file.path)
    source, headers_by_key = open_codelist(file, [CONCEPT_ID_KEY, *OPTION_KEYS])
    # A "key" is a column header in normalised form.
    column_key = normalize_header(file.column) if file.column else CONCEPT_ID_KEY
    has_other_codes = bool(headers_by_key.keys() & CODE_HEADERS.keys())
    use_concept_ids = file.column or prefer_concept_ids or not has_other_codes
    # `file.system` is the configured coding system. If there is none, infer it from the header.
    is_inferred_concept_set = (
        file.system is None
        and use_concept_ids
        and column_key in headers_by_key
        and column_key.endswith(CONCEPT_ID_KEY)
        and "snomed" not in column_key  # a "SNOMED concept id" is not an OMOP concept id
    )
    if file.system != "concept_id" and not is_inferred_concept_set:
        return []
    if column_key not in headers_by_key:
        raise InputError(
            f"{file.path} has no column concept_id; set `column` to the column of concept ids"
        )
    # A file may contain several concept sets. `set_keys` are the columns that name a row's set.
    set_keys = [
        key
        for key in headers_by_key
        if SET_NAME_PATTERN.fullmatch(key) or (key == "name" and "conceptname" in headers_by_key)
    ]
    rows = read_filtered_rows(source, headers_by_key, column_key, file)
    other_keys = list_other_keys(headers_by_key, column_key, file)
    # `decision_keys` are the columns with words such as "include" and "exclude".
    decision_keys = _check_selection_columns([row for _, row in rows], other_keys, file.path)
    members = []
    for line_number, row in rows:
        if concept := row[column_key].removesuffix(".0"):
            set_name = "\t".join(_normalize_set_name(row[key]) for key in set_keys)
            location = f"{file.path}, line {line_number}"
            members.append(_parse_member(concept, row, location, decision_keys, set_name))
    if not members:
        raise InputError(f"{file.path}: the column {headers_by_key[column_key]} has no concepts")
    sets_with_inclusions = {member.set_name for member in members if not member.is_excluded}
    if any(member.set_name not in sets_with_inclusions for member in members):
        advice = (
            f"; each value of {headers_by_key[set_keys[0]]} defines a separate set"
            if set_keys
            else ""
        )
        raise InputError(f"{file.path}: a concept set has only excluded concepts{advice}")
    return members


def _normalize_set_name(name: str) -> str:
    """Normalise a concept set's name, so that spelling variants of it compare equal.

    Case, Unicode compatibility forms, extra spaces and a final period are ignored.
    """
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def _read_atlas_json(path: Path) -> list[ConceptSetMember]:
    """Return the members of a concept set exported as JSON by ATLAS, OHDSI's cohort tool."""
    try:
        content = json.loads(path.read_bytes())
        items = (
            content if isinstance(content, list) else content.get("expression", content)["items"]
        )
        rows = [_flatten_item(item) for item in items]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg})") from None
    except AttributeError, KeyError, TypeError, ValueError, RecursionError:
        rows = []
    if not rows:
        raise InputError(
            f"{path} is not a single ATLAS concept set; expected `items` that each have a `concept`"
        )
    # Find any fields whose values are words such as "include" and "exclude".
    decision_keys = _check_selection_columns(
        rows, sorted({key for row in rows for key in row}), path
    )
    return [
        _parse_member(row[CONCEPT_ID_KEY], row, f"{path}, item {number}", decision_keys)
        for number, row in enumerate(rows, start=1)
    ]


def _check_selection_columns(rows: list[CodelistRow], keys: list[str], path: Path) -> list[str]:
    """Return the columns in `keys` that mark rows with words such as "include" and "exclude".

    Raise InputError if any other column seems to select rows, since it would be ignored.
    `OPTION_KEYS`, such as `descendants`, are skipped because `_parse_member` reads them.
    """
    decision_keys = find_decision_keys(rows, [key for key in keys if key not in OPTION_KEYS])
    unknown_keys = [key for key in keys if key not in (*OPTION_KEYS, *decision_keys)]
    # Do not advise filtering rows: an excluded concept whose row is filtered out could come back
    # as a descendant of an included concept.
    advice = "Replace it with a column `excluded` or `descendants` of true and false, or remove it"
    reject_unhandled_selection_columns(rows, unknown_keys, str(path), advice)
    return decision_keys


def _flatten_item(item: dict[str, Any]) -> CodelistRow:
    """Convert one concept's entry in an ATLAS JSON export to a row like those of a CSV file.

    The row has the entry's options and the concept id, as strings keyed by normalised header.
    """
    concept = {normalize_header(key): value for key, value in item["concept"].items()}
    row = {
        normalize_header(key): "" if value is None else str(value) for key, value in item.items()
    }
    return row | {CONCEPT_ID_KEY: str(concept[CONCEPT_ID_KEY]).removesuffix(".0")}


def _parse_member(
    concept: str, row: CodelistRow, location: str, decision_keys: list[str], set_name: str = ""
) -> ConceptSetMember:
    """Parse a row's concept id and its options: excluded, with descendants, with mapped concepts.

    `decision_keys` are columns with words such as "include" and "exclude". All the columns for one
    option must agree. `location` prefixes error messages.
    """
    if not (concept.isascii() and concept.isdigit() and len(concept) < len(str(MAX_CONCEPT_ID))):
        raise InputError(f"{location}: {concept[:40]!r} is not a concept id; expected digits only")
    options = {}
    for option, keys in CONCEPT_SET_OPTIONS.items():
        texts = [row[key] for key in keys if key in row]
        if invalid_texts := [text for text in texts if text.lower() not in BOOLEAN_STRINGS]:
            raise InputError(f"{location}: {invalid_texts[0][:40]!r} is neither true nor false")
        values = {BOOLEAN_STRINGS[text.lower()] for text in texts}
        if option == "is_excluded":
            # `DECISION_KEYWORDS` maps a word to True if it excludes the row.
            values |= {
                DECISION_KEYWORDS.get(row.get(key, "").lower(), False) for key in decision_keys
            }
        if len(values) > 1:
            raise InputError(f"{location}: the columns for {keys[0]} disagree; keep one")
        options[option] = any(values)
    return ConceptSetMember(int(concept), set_name=set_name, **options)
