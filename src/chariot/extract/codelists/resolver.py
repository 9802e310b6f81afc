"""Look up the codes of a study's codelists in the code dictionaries of the patient data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.codelists.concept_sets import ConceptSetMember, read_concept_set
from chariot.extract.codelists.definitions import (
    CodelistDefinition,
    CodelistKind,
    build_medical_query,
    build_product_query,
    build_unknown_route_query,
)
from chariot.extract.codelists.readers import AURUM_ID_SYSTEMS, read_codelist
from chariot.extract.codelists.sources import CodelistSources, find_codelist_sources
from chariot.extract.database import Database, build_in_clause, store_table
from chariot.files import SYNTHETIC_MARKER
from chariot.study.extraction import CodelistFile, ExtractionConfig

DICTIONARY_TABLES: dict[CodelistKind, str] = {
    "observation": "medical_dictionary",
    "drugissue": "product_dictionary",
}
KIND_BY_SYSTEM: dict[str, CodelistKind] = {
    "medcodeid": "observation",
    "read": "observation",
    "prodcodeid": "drugissue",
    "icd10": "icd10",
}
KIND_NAMES = {"observation": "medical", "drugissue": "product", "icd10": "ICD-10"}

PORTABLE_SOURCE_LABEL = "portable definition (model-labelled, no clinical review)"
MISSING_TERM = "(not in the dictionary)"
WITH_CHILDREN = "with its children"
# Constraints on a record's route, least restrictive first. Only "stated_oral" rejects a record with
# no route.
ROUTE_RULES = (None, "systemic", "oral", "stated_oral")


@dataclass(frozen=True)
class Codelist:
    """A resolved codelist: its codes, their terms and a description of its origin."""

    kind: CodelistKind | None  # None for an OMOP concept set, which may mix kinds
    source: str
    terms: dict[str, str]  # by code
    # The number of the file's Read codes or SNOMED CT concepts that are not in the dictionary.
    unmatched_count: int = 0
    is_portable: bool = False  # wholly or partly from a built-in definition
    route_rules: Mapping[str, str | None] = field(default_factory=dict)  # by code

    @property
    def is_empty(self) -> bool:
        """Whether the codelist has no code that was found in the source's code dictionary."""
        return set(self.terms.values()) <= {MISSING_TERM}

    def expand_code(self, code: str) -> list[str]:
        """Return `code`, plus its ten subcodes if it is an ICD-10 code that covers them.

        Such a code has `WITH_CHILDREN` as its description. For example, I21 covers I210 to I219.
        """
        if self.kind == "icd10" and self.terms[code] == WITH_CHILDREN:
            return [code, *(f"{code}{digit}" for digit in range(10))]
        return [code]


class Vocabulary(ABC):
    """The code dictionaries of a source of patient records, loaded into SQL tables on demand."""

    code_systems: tuple[str, ...]  # the source's native id systems
    is_complete: bool  # if false, unused codes may be absent, so an empty match is not an error
    has_record_routes = False  # whether drug records have a route column

    def __init__(self, database: Database, directory: Path | None) -> None:
        """Note whether the data in `directory` are synthetic, which a marker file there shows."""
        self.database = database
        self._loaded_kinds = set[CodelistKind]()
        self.is_synthetic = directory is not None and (directory / SYNTHETIC_MARKER).exists()

    @abstractmethod
    def has_dictionary(self, kind: CodelistKind) -> bool:
        """Return whether the source has a dictionary of medical or drug codes, as `kind` says."""

    @abstractmethod
    def load_dictionary(self, kind: CodelistKind) -> None:
        """Load the dictionary of medical or drug codes (`kind`). Raise InputError if absent."""

    def expand_concept_set(
        self, members: list[ConceptSetMember], path: Path
    ) -> dict[str, str | None]:
        """Return the names, by concept id, of the concepts that an OMOP concept set covers.

        This default raises InputError. The vocabulary class for OMOP data overrides it.
        """
        raise InputError(f"{path} contains OMOP concept ids, which cannot be used with CPRD Aurum")

    def find_by_name(self, names: tuple[str, ...]) -> dict[str, str]:
        """Return the concepts whose name is in `names`, as a mapping from code to name.

        This default finds none. The vocabulary class for OMOP data overrides it.
        """
        return {}

    @property
    def loaded_tables(self) -> dict[CodelistKind, str]:
        """The table name of each code dictionary that has been loaded so far, by record type."""
        return {
            kind: table for kind, table in DICTIONARY_TABLES.items() if kind in self._loaded_kinds
        }

    def ensure_dictionary(self, kind: CodelistKind) -> str:
        """Return the table name of the medical or drug dictionary (`kind`), loading it once."""
        if kind not in self._loaded_kinds:
            self.load_dictionary(kind)
            self._loaded_kinds.add(kind)
        return DICTIONARY_TABLES[kind]


@dataclass
class CodelistResolution:
    """Resolved codelists by name, with the errors and notes from resolving them."""

    codelists: dict[str, Codelist] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def resolve_codelists(config: ExtractionConfig, vocabulary: Vocabulary) -> CodelistResolution:
    """Look up each codelist of `config` in the data's code dictionaries, collecting any errors."""
    resolver = CodelistResolver(find_codelist_sources(config, vocabulary.is_synthetic), vocabulary)
    for name in resolver.codelist_sources.sources:
        try:
            resolver.resolve_codelist(name)
        except InputError as error:
            resolver.result.errors.append(str(error))
    result = resolver.result
    # A group is a single codelist, or all the codelists of one level of a categorical variable.
    empty_groups = [
        group
        for group in config.codelist_groups
        if all(name in result.codelists and result.codelists[name].is_empty for name in group)
    ]
    # An OMOP vocabulary may omit codes that no patient has, so an empty group is not an error.
    if vocabulary.is_complete:
        result.errors += [
            f"The codelist {' or '.join(group)} ({result.codelists[group[0]].source}) matches "
            "nothing in the delivery's dictionary"
            for group in empty_groups
        ]
    elif empty_groups:
        names = ", ".join(sorted({name for group in empty_groups for name in group}))
        result.notes.append(f"These codelists match nothing in the vocabulary: {names}.")
    result.errors += _list_kind_errors(config, result.codelists) + _list_linkage_errors(
        config, result.codelists
    )
    result.errors = list(dict.fromkeys(result.errors))
    return result


class CodelistResolver:
    """Look up the codes of codelists in code dictionaries, caching them in `result`."""

    def __init__(self, codelist_sources: CodelistSources, vocabulary: Vocabulary) -> None:
        self.database = vocabulary.database
        self.vocabulary = vocabulary
        self.codelist_sources = codelist_sources
        self.result = CodelistResolution(errors=list(self.codelist_sources.errors))

    def resolve_codelist(self, name: str, include_stack: tuple[str, ...] = ()) -> Codelist:
        """Return the codelist `name` with its codes looked up in the vocabulary, caching it.

        `include_stack` is the chain of codelists that led to `name`, each including the next. It is
        used to detect a cycle.
        """
        if name in include_stack:
            raise InputError(f"The codelist definition {name} includes itself")
        if name not in self.codelist_sources.sources:
            raise InputError(
                f"The codelist {include_stack[-1]} includes {name}, which does not exist"
            )
        if name not in self.result.codelists:
            source = self.codelist_sources.sources[name]
            self.result.codelists[name] = (
                self._resolve_definition(name, source, include_stack)
                if isinstance(source, CodelistDefinition)
                else self._resolve_file(name, source)
            )
        return self.result.codelists[name]

    def _resolve_definition(
        self, name: str, definition: CodelistDefinition, include_stack: tuple[str, ...]
    ) -> Codelist:
        """Return the codes that match a definition's rules, or are in a codelist it includes.

        A definition describes a codelist by search rules, such as drug substances. Its `kind` is
        the type of code: "observation" (medical), "drugissue" (drug product) or "icd10".

        In the result, `terms` maps each code to its description. `route_rules` maps each drug code
        to the route of administration that a prescription must have.
        """
        components = [
            self.resolve_codelist(included_name, (*include_stack, name))
            for included_name in definition.includes
        ]
        origin_label = (
            PORTABLE_SOURCE_LABEL
            if definition.is_builtin
            else f"definition in {definition.path.name}"
        )
        if definition.kind == "icd10":
            components.append(
                Codelist("icd10", origin_label, _build_icd10_terms(list(definition.icd10)))
            )
        elif kind := definition.kind:
            # Medcodeids are CPRD Aurum's own medical codes, which OMOP data do not have.
            if "medcodeid" not in self.vocabulary.code_systems:
                definition = definition.model_copy(update={"medcodeids": ()})
            query = (
                build_medical_query(definition)
                if kind == "observation"
                else build_product_query(definition)
            )
            terms = self._fetch_terms(kind, f"code IN ({query})")
            terms = dict.fromkeys(definition.medcodeids, MISSING_TERM) | terms
            terms |= self.vocabulary.find_by_name(definition.names)
            components.append(
                Codelist(
                    kind, origin_label, terms, route_rules=dict.fromkeys(terms, definition.route)
                )
            )
            # A product of unknown route counts only if the prescription states an oral route.
            if definition.route == "oral" and self.vocabulary.has_record_routes:
                terms = self._fetch_terms(
                    kind, f"code IN ({build_unknown_route_query(definition)})"
                )
                stated_oral_rules = dict.fromkeys(terms, "stated_oral")
                components.append(
                    Codelist(kind, origin_label, terms, route_rules=stated_oral_rules)
                )
        # An OMOP concept set has no kind, and may be combined with anything but ICD-10 codes.
        kinds = {component.kind or "concept" for component in components}
        if len(kinds) > 1 and ("concept" not in kinds or "icd10" in kinds):
            raise InputError(
                f"The codelist {name} includes codelists of different kinds (medical, product or "
                "ICD-10)"
            )
        # Merge the codes. An ICD-10 code marked as covering its subcodes (`WITH_CHILDREN`) in any
        # component keeps that mark.
        terms = {}
        for component in components:
            terms |= {
                code: term
                for code, term in component.terms.items()
                if terms.get(code) != WITH_CHILDREN
            }
        origin_labels = dict.fromkeys(
            [origin_label, *(component.source for component in components)]
        )
        # "Portable" means wholly or partly from one of the package's built-in definitions.
        is_portable = definition.is_builtin or any(
            component.is_portable for component in components
        )
        route_rules = {code: _find_least_restrictive_rule(code, components) for code in terms}
        return Codelist(
            kind=components[0].kind,
            source=" with ".join(origin_labels),
            terms=terms,
            is_portable=is_portable,
            route_rules=route_rules,
        )

    def _resolve_file(self, name: str, file: CodelistFile) -> Codelist:
        """Read a codelist file and look up its codes, adding a note about any that are missing.

        A codelist's `kind` is the type of its codes: medical, drug product or ICD-10. It is None
        for an OMOP concept set, which may mix types. `terms` maps each code to its description.
        """
        if members := read_concept_set(
            file, prefer_concept_ids="concept_id" in self.vocabulary.code_systems
        ):
            concepts = self.vocabulary.expand_concept_set(members, file.path)
            return Codelist(
                kind=None,
                source=_describe_file(file),
                terms={concept: term or MISSING_TERM for concept, term in concepts.items()},
            )
        parsed = read_codelist(file)
        if parsed.system in AURUM_ID_SYSTEMS and parsed.system not in self.vocabulary.code_systems:
            raise InputError(
                f"{file.path} contains Aurum ids, which cannot be used with OMOP. Use concept "
                "ids, or set `column` to a column of SNOMED CT, Read or ICD-10 codes"
            )
        if parsed.system is None:
            raise InputError(
                f"{file.path}: the column {parsed.column} has an unknown or mixed coding system. "
                "Set `system`, or filter rows with `where`, under "
                f"extraction.codelists.files.{name}"
            )
        expected_kind = self._get_expected_kind(name)
        # SNOMED CT codes may be medical or product codes, but never ICD-10.
        assumed_kind = None if expected_kind == "icd10" else expected_kind
        kind = (
            KIND_BY_SYSTEM.get(parsed.system)
            or assumed_kind
            or self._infer_concept_kind(parsed.codes)
        )
        if expected_kind and kind != expected_kind:
            raise InputError(
                f"{file.path} has {KIND_NAMES[kind]} codes; {name} needs "
                f"{KIND_NAMES[expected_kind]} codes"
            )
        source = _describe_file(file)
        code_count = len(parsed.codes)
        if parsed.blank_row_count:
            self.result.notes.append(
                f"{name}: {parsed.blank_row_count} rows of {source} have no code in "
                f"{parsed.column}."
            )
        if kind == "icd10":
            return Codelist(kind, source, _build_icd10_terms(parsed.codes))
        if parsed.system in ("read", "snomed"):
            # `code_sql` selects the dictionary's Read code or SNOMED CT concept. A Read code is
            # truncated to the length of the file's codes (5 or 7 characters).
            code_sql = (
                f"left(read, {min(map(len, parsed.codes))})"
                if parsed.system == "read"
                else "concept"
            )
            terms = self._fetch_terms(kind, build_in_clause(code_sql, parsed.codes))
            dictionary = self.vocabulary.ensure_dictionary(kind)
            dictionary_codes = self.database.execute(
                f"SELECT DISTINCT {code_sql} FROM {dictionary}"
            )
            unmatched_count = len(
                set(parsed.codes) - {code for (code,) in dictionary_codes.fetchall()}
            )
            if unmatched_count:
                self.result.notes.append(
                    f"{name}: {unmatched_count} of the {code_count} codes in {source} are not in "
                    "the dictionary, so they match nothing."
                )
            return Codelist(kind, source, terms, unmatched_count)
        # The remaining case is CPRD Aurum ids, which can match records without a dictionary.
        if not self.vocabulary.has_dictionary(kind):
            return Codelist(kind, source, dict.fromkeys(parsed.codes, ""))
        terms = self._fetch_terms(kind, build_in_clause("code", map(int, parsed.codes)))
        if missing_count := code_count - len(terms):
            note = (
                f"{name}: {missing_count} of the {code_count} codes in {source} are not in the "
                "dictionary, and are kept."
            )
            if rounded_lines := [
                parsed.line_by_code[code]
                for code in parsed.possibly_rounded_codes
                if code not in terms
            ]:
                note += (
                    f" A spreadsheet may have rounded {len(rounded_lines)} of them, first on line "
                    f"{rounded_lines[0]}."
                )
            self.result.notes.append(note)
        return Codelist(kind, source, dict.fromkeys(parsed.codes, MISSING_TERM) | terms)

    def _get_expected_kind(self, name: str) -> CodelistKind | None:
        """Return the type of code (medical, drug or ICD-10) expected in codelist `name`'s file.

        A file can override a definition (a codelist specified by search rules) of the same name,
        and must then have the same type. A definition with no type takes the first type among the
        definitions that it includes. Return None if no type is found.
        """
        definitions = self.codelist_sources.definitions
        if name not in definitions:
            return None
        for candidate in (name, *definitions[name].includes):
            if candidate in definitions and (kind := definitions[candidate].kind):
                return kind
        return None

    def _infer_concept_kind(self, concepts: list[str]) -> CodelistKind:
        """Return whether the SNOMED CT `concepts` are medical ("observation") or drug codes.

        The type whose code dictionary has more matches is chosen.
        """
        available_kinds = [
            kind for kind in DICTIONARY_TABLES if self.vocabulary.has_dictionary(kind)
        ]
        return max(
            available_kinds or ["observation"],
            key=lambda kind: len(self._fetch_terms(kind, build_in_clause("concept", concepts))),
        )

    def _fetch_terms(self, kind: CodelistKind, condition: str) -> dict[str, str]:
        """Return descriptions by code, for the dictionary rows that meet the SQL `condition`."""
        dictionary = self.vocabulary.ensure_dictionary(kind)
        query = f"""SELECT code::VARCHAR, coalesce(min(term), '') FROM {dictionary}
            WHERE code IS NOT NULL AND {condition} GROUP BY code"""
        return dict(self.database.execute(query).fetchall())


def _find_least_restrictive_rule(code: str, components: list[Codelist]) -> str | None:
    """Return the loosest rule on route of administration that any codelist gives a drug `code`.

    `components` are the codelists being combined. `ROUTE_RULES` lists the rules from loosest to
    strictest, starting with None, which accepts any route.
    """
    rules = (component.route_rules.get(code) for component in components if code in component.terms)
    return min(rules, key=ROUTE_RULES.index)


def _describe_file(file: CodelistFile) -> str:
    """Return a codelist's file name and row filters for reports, omitting its private directory."""
    filters = [f"{column} = {allowed_values}" for column, allowed_values in file.where.items()]
    return ", ".join([file.path.name, *filters])


def _build_icd10_terms(codes: list[str]) -> dict[str, str]:
    """Map each ICD-10 code, without its period, to `WITH_CHILDREN` or an empty description.

    `WITH_CHILDREN` means that a code also matches its subcodes, as I21 matches I21.0. It is given
    to each three-character code that has no subcode in `codes`.
    """
    codes = [code.replace(".", "") for code in codes]
    parents = {code[:3] for code in codes if len(code) > 3}
    return {code: WITH_CHILDREN if len(code) == 3 and code not in parents else "" for code in codes}


def _list_kind_errors(config: ExtractionConfig, codelists: dict[str, Codelist]) -> list[str]:
    """Return an error for each codelist whose type of code does not suit its use.

    The types are medical ("observation"), drug ("drugissue") and ICD-10. For example, hospital
    records need ICD-10 codes, and measurements need medical codes.
    """
    expected_kinds: list[tuple[str, tuple[str, ...]]] = [
        (treatment.codelist, ("drugissue", "observation")) for treatment in config.treatments
    ]
    for codes in (config.exclusion, config.outcome, *config.further_outcomes):
        for source in config.record_sources:
            kinds = ("observation", "drugissue") if source == "primary_care" else ("icd10",)
            expected_kinds += [(name, kinds) for name in getattr(codes, source, ())]
    for variable in config.all_variables:
        # Binary flags, record counts and categories may use any type of code.
        if variable.kind not in ("flag", "count", "category"):
            expected_kinds += [
                (name, ("observation",)) for group in variable.codelist_groups for name in group
            ]
    return [
        f"The codelist {name} has {KIND_NAMES[kind]} codes, but is used where "
        f"{KIND_NAMES[kinds[0]]} codes are needed"
        for name, kinds in expected_kinds
        if name in codelists and (kind := codelists[name].kind) and kind not in kinds
    ]


def _list_linkage_errors(config: ExtractionConfig, codelists: dict[str, Codelist]) -> list[str]:
    """Return an error for each ICD-10 codelist used although hospital linkage is disabled.

    Without hospital records, a variable that uses such a codelist would be 0 for every patient, and
    an eligibility criterion would match no patient.
    """
    if config.linkage:
        return []
    names = [
        name
        for variable in config.all_variables
        for group in variable.codelist_groups
        for name in group
    ]
    names += [
        name for criterion in config.eligibility_criteria for (name,) in criterion.codelist_groups
    ]
    return [
        f"The codelist {name} has ICD-10 codes, but no hospital records are read, since "
        "extraction.linkage is false. Drop the variable or criterion that uses it"
        for name in names
        if name in codelists and codelists[name].kind == "icd10"
    ]


def list_code_entries(codelists: dict[str, Codelist]) -> list[tuple[str, str]]:
    """Return the sorted (codelist name, code) pairs of all the codelists.

    A pair's position in the result identifies it in SQL tables, as the column `entry_index`.
    Within a codelist, numeric codes are in numeric order, after any other codes.
    """
    return [
        (name, code)
        for name in sorted(codelists)
        for code in sorted(
            codelists[name].terms, key=lambda code: (len(code) if code.isdigit() else 0, code)
        )
    ]


def store_codes(database: Database, codelists: dict[str, Codelist]) -> dict[str, int]:
    """Create the table `codes`, with a row per codelist and code, and return the codelists' ids.

    - An ICD-10 code that covers its subcodes also gets a row for each subcode.
    - `entry_index` numbers the (codelist, code) pairs, before subcodes are added.
    - `route_rule` restricts a drug's route of administration, for example to oral.
    """
    codelist_ids = {name: codelist_id for codelist_id, name in enumerate(sorted(codelists))}
    rows = [
        {
            "kind": codelists[name].kind,
            "code": expanded_code,
            "codelist_id": codelist_ids[name],
            "entry_index": entry_index,
            "route_rule": codelists[name].route_rules.get(code),
        }
        for entry_index, (name, code) in enumerate(list_code_entries(codelists))
        for expanded_code in codelists[name].expand_code(code)
        # Skip a subcode that the codelist also lists explicitly, as it gets its own row.
        if expanded_code == code or expanded_code not in codelists[name].terms
    ]
    schema = {
        "kind": pa.string(),
        "code": pa.string(),
        "codelist_id": pa.int16(),
        "entry_index": pa.int32(),
        "route_rule": pa.string(),
    }
    store_table(database, "codes", pa.Table.from_pylist(rows, pa.schema(schema)))
    return codelist_ids
