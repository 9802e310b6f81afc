"""Codelists defined by matching rules, and the SQL that finds their codes in a dictionary."""

import re
import string
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, StringConstraints, ValidationError, model_validator

from chariot.errors import raise_if_errors
from chariot.files import RESOURCE_DIRECTORY
from chariot.study.base import FrozenModel, Name
from chariot.study.loading import format_validation_errors, read_config_file

BUILTIN_DIRECTORY = (RESOURCE_DIRECTORY / "codelists").resolve()
READ_CODE_ALPHABET = string.digits + string.ascii_uppercase + string.ascii_lowercase

# The type of record that a codelist is matched against.
CodelistKind = Literal["observation", "drugissue", "icd10"]


def _split_tokens(value: Any) -> list[str]:
    """Split a string, or each item of a list, on whitespace. Reject unquoted YAML floats."""
    tokens = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, float):
            raise ValueError(f"put {item} in quotes")
        tokens += str(item).split()
    return tokens


def _expand_code_ranges(value: Any) -> list[str]:
    """Split `value` into codes, expanding ranges such as 1Z12-1Z16 and I20-I25."""
    codes = []
    for token in _split_tokens(value):
        # A range is two codes that differ only in their final letter or digit.
        if range_match := re.fullmatch(r"([\w.]+)([^\W_])-\1([^\W_])", token, flags=re.ASCII):
            prefix, start_character, end_character = range_match.groups()
            start_index = READ_CODE_ALPHABET.index(start_character)
            end_index = READ_CODE_ALPHABET.index(end_character)
            final_characters = READ_CODE_ALPHABET[start_index : end_index + 1]
            # A descending range has no codes, so it is kept unexpanded.
            codes += [prefix + character for character in final_characters] or [token]
        else:
            codes.append(token)
    return codes


ExpandRanges = BeforeValidator(_expand_code_ranges)
ReadCode = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9.]{1,7}$")]
NumericCode = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,19}$")]
LoincCode = Annotated[str, StringConstraints(pattern=r"^(LA)?[0-9]{1,7}-[0-9]$")]
Substance = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")]
Icd10Code = Annotated[str, StringConstraints(pattern=r"^[A-Z][0-9][0-9](\.?[0-9])?$")]


class CodelistDefinition(FrozenModel):
    """A codelist defined by matching rules. codelists/README.md documents the fields."""

    path: Path
    about: str = ""
    includes: Annotated[tuple[Name, ...], ExpandRanges] = ()
    read: Annotated[tuple[ReadCode, ...], ExpandRanges] = ()
    concepts: Annotated[tuple[NumericCode, ...], ExpandRanges] = ()
    medcodeids: Annotated[tuple[NumericCode, ...], ExpandRanges] = ()
    # LOINC codes contain a hyphen, so ranges are not expanded.
    loinc: Annotated[tuple[LoincCode, ...], BeforeValidator(_split_tokens)] = ()
    names: tuple[Annotated[str, StringConstraints(min_length=1)], ...] = ()
    not_read: Annotated[tuple[ReadCode, ...], ExpandRanges] = ()
    not_concepts: Annotated[tuple[NumericCode, ...], ExpandRanges] = ()
    substances: Annotated[tuple[Substance, ...], ExpandRanges] = ()
    route: Literal["oral", "systemic"] | None = None
    icd10: Annotated[tuple[Icd10Code, ...], ExpandRanges] = ()

    @model_validator(mode="after")
    def _require_single_kind(self) -> Self:
        """Require rules for exactly one record type: observation, prescription or ICD-10.

        A definition that includes other codelists may instead have no rules of its own.
        """
        if len(self._kinds) > 1 or not (self._kinds or self.includes):
            raise ValueError("specify exactly one of medical codes, substances and ICD-10 codes")
        return self

    @property
    def _kinds(self) -> list[CodelistKind]:
        """The record types (observation, prescription, ICD-10) that have matching rules here."""
        codes_by_kind: dict[CodelistKind, tuple[str, ...]] = {
            "observation": self.read + self.concepts + self.medcodeids + self.loinc + self.names,
            "drugissue": self.substances,
            "icd10": self.icd10,
        }
        return [kind for kind, codes in codes_by_kind.items() if codes]

    @property
    def is_builtin(self) -> bool:
        """Whether the definition comes with this package, rather than from the user's study."""
        return self.path.parent == BUILTIN_DIRECTORY

    @property
    def kind(self) -> CodelistKind | None:
        """The record type, or None if the definition only includes other codelists."""
        return next(iter(self._kinds), None)


def read_definitions(directory: Path) -> dict[str, CodelistDefinition]:
    """Return the rule-based codelist definitions by name.

    These are the built-in ones, plus those in the YAML files in `directory`, which take precedence.
    """
    definitions: dict[str, CodelistDefinition] = {}
    errors = []
    for search_directory in dict.fromkeys([BUILTIN_DIRECTORY, directory.resolve()]):
        directory_definitions: dict[str, CodelistDefinition] = {}
        for path in sorted(search_directory.glob("*.yaml")):
            for name, fields in read_config_file(path).items():
                if name in directory_definitions:
                    errors.append(
                        f"{path}: {name} is also defined in {directory_definitions[name].path.name}"
                    )
                try:
                    raw_definition = (
                        {**fields, "path": path} if isinstance(fields, dict) else fields
                    )
                    directory_definitions[name] = CodelistDefinition.model_validate(raw_definition)
                except ValidationError as error:
                    errors += [
                        f"{path}: {name}: {message}" for message in format_validation_errors(error)
                    ]
        # An unmodified copy of a built-in definition still counts as built-in.
        for name, definition in directory_definitions.items():
            previous = definitions.get(name)
            if not previous or previous.model_dump(exclude={"path"}) != definition.model_dump(
                exclude={"path"}
            ):
                definitions[name] = definition
    raise_if_errors(errors)
    return definitions


def build_medical_query(definition: CodelistDefinition) -> str:
    """Return SQL that selects the codes of `medical_dictionary` matched by `definition`.

    A code matches by Read code prefix, SNOMED CT concept, CPRD Aurum code id or LOINC code, unless
    a `not_` rule excludes it. Codes are interpolated without escaping, because validation rejects
    quotes.
    """

    def build_in_test(column: str, codes: tuple[str, ...]) -> str:
        """Return SQL for whether `column` is one of `codes`. A NULL value gives false."""
        return f"coalesce({column} IN ('" + "', '".join(codes) + "'), false)" if codes else "false"

    def build_prefix_test(prefixes: tuple[str, ...]) -> str:
        """Return SQL for whether the Read code (column `read`) starts with one of `prefixes`."""
        pattern = "|".join(map(re.escape, prefixes))
        return f"coalesce(regexp_matches(read, '^({pattern})'), false)" if prefixes else "false"

    is_excluded = (
        f"({build_prefix_test(definition.not_read)} OR "
        f"{build_in_test('concept', definition.not_concepts)})"
    )
    has_read_code = build_prefix_test(definition.read)
    has_medcodeid = build_in_test("code", definition.medcodeids)
    is_matched = f"""(({has_read_code} OR {build_in_test("concept", definition.concepts)}
        OR {has_medcodeid} OR {build_in_test("loinc", definition.loinc)})
        AND NOT {is_excluded})"""
    # Codes with no Read code are added if they share a SNOMED CT concept with a matched code. A
    # concept that also has an unmatched Read code is broader than the codelist, so it is not used.
    return f"""
        WITH matched AS MATERIALIZED (
            SELECT code, concept FROM medical_dictionary WHERE {is_matched}
        ),
        same_concept_codes AS MATERIALIZED (
            FROM medical_dictionary WHERE concept IN (SELECT concept FROM matched)
        )
        SELECT code FROM matched
        UNION SELECT code FROM same_concept_codes WHERE read IS NULL AND concept NOT IN (
            SELECT concept FROM same_concept_codes WHERE read IS NOT NULL AND NOT {is_matched})"""


LOCAL_ROUTE_PATTERN = (
    r"eye|ear|nasal|nose|ocular|ophthalmic|auricular|otic|cutaneous|topical|rectal|vaginal"
    r"|cream|ointment|gel"
)
ORAL_PATTERN = r"oral|tablets?|capsules?|tabs?|caps?|syrup|elixir"
OROMUCOSAL_PATTERN = r"buccal|oromucosal|mouthwash|lozenges?|pellets?|paste"
PARENTERAL_PATTERN = (
    r"inject\w*|infusion|syringe|vials?|ampoules?|inhal\w*|implant|enema|suppositor\w*"
)


def _build_word_match(text_sql: str, pattern: str) -> str:
    """Return a case-insensitive SQL test for `pattern` as a whole word in `text_sql`."""
    return rf"regexp_matches({text_sql}, '\b({pattern})\b', 'i')"


def build_unknown_route_query(definition: CodelistDefinition) -> str:
    """Return SQL for the drug products with one of the definition's substances but no known route.

    The route of administration is unknown if the product's name (`term`) mentions no dose form or
    route, as when the name is only an ingredient.
    """
    form_pattern = "|".join(
        [LOCAL_ROUTE_PATTERN, ORAL_PATTERN, OROMUCOSAL_PATTERN, PARENTERAL_PATTERN]
    )
    base_query = build_product_query(definition.model_copy(update={"route": None}))
    return f"{base_query} AND NOT {_build_word_match('term', form_pattern)}"


def build_product_query(definition: CodelistDefinition) -> str:
    """Return SQL for the codes of the drug products with the definition's substance and route.

    If `product_dictionary` gives no route of administration, the route is inferred from the
    product's name (`term`) and formulation. "Local" routes, such as eye drops, are not systemic.
    """
    form_sql = "concat_ws(' ', formulation, term)"
    is_local = _build_word_match(form_sql, LOCAL_ROUTE_PATTERN)
    route_sql = "nullif(route, 'Route of administration not applicable')"
    is_oral = _build_word_match(form_sql, ORAL_PATTERN)
    is_oromucosal = _build_word_match(form_sql, OROMUCOSAL_PATTERN)
    has_local_route = _build_word_match(route_sql, LOCAL_ROUTE_PATTERN)
    route_conditions = {
        None: "true",
        "oral": f"""coalesce({_build_word_match(route_sql, "oral")},
            {is_oral} AND NOT {is_local} AND NOT {is_oromucosal})""",
        "systemic": f"NOT coalesce({has_local_route}, {is_local})",
    }
    has_substance = _build_word_match("coalesce(substance, term)", "|".join(definition.substances))
    return (
        f"SELECT code FROM product_dictionary WHERE {has_substance} AND "
        f"{route_conditions[definition.route]}"
    )
