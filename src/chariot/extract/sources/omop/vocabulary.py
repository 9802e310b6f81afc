"""Load the OMOP vocabulary tables as dictionaries for resolving codelists."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.codelists.concept_sets import ConceptSetMember
from chariot.extract.codelists.definitions import CodelistKind
from chariot.extract.codelists.resolver import Vocabulary
from chariot.extract.database import Database, build_in_clause, fetch_scalar, store_table
from chariot.extract.icd10 import normalize_icd10
from chariot.extract.sources.omop.reader import OmopTableReader, build_schema
from chariot.extract.units import UNIT_CONCEPT_NAMES, normalize_ucum_unit

ICD10_VOCABULARIES = ("ICD10", "ICD10CM", "ICD10GM", "ICD10CN", "CIM10", "KCD7")
IS_VALID = "coalesce(invalid, '') NOT IN ('D', 'U')"
MAPS_TO = f"relation = 'Maps to' AND {IS_VALID}"


def load_lookup_table(
    database: Database, reader: OmopTableReader, table: str, condition: str = "true"
) -> bool:
    """Load the rows of `table` that satisfy the SQL `condition` into `database`.

    Return whether the source table had any rows before filtering.
    """
    store_table(database, table, build_schema(table).empty_table())
    row_count = 0
    for block in reader.iter_blocks(table):
        database.register("block", block)
        database.execute(f"INSERT INTO {table} FROM block WHERE {condition}")
        database.unregister("block")
        row_count += len(block)
    return row_count > 0


class OmopVocabulary(Vocabulary):
    """The concepts, mappings and hierarchy of an OMOP export, loaded on demand."""

    code_systems = ("concept_id",)
    is_complete = False
    has_record_routes = True

    def __init__(self, database: Database, reader: OmopTableReader) -> None:
        """Prepare to load vocabulary tables from `reader` into `database` when first needed."""
        location = reader.export.location
        super().__init__(database, location if isinstance(location, Path) else None)
        self._reader = reader

    @cached_property
    def _has_concepts(self) -> bool:
        """Whether the table `concept` has rows. The first access loads it."""
        # The concept id 0 is OMOP's placeholder for "no concept".
        return load_lookup_table(self.database, self._reader, "concept", "code != 0")

    def has_dictionary(self, kind: CodelistKind) -> bool:
        """Return whether the table `concept`, which serves every `kind` of code, has any rows."""
        return self._has_concepts

    def _fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Run `query` after loading the table `concept`, which is empty if the export has none."""
        _ = self._has_concepts  # the first access to this cached property loads the table
        return self.database.execute(query).fetchall()

    def find_by_name(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map concept id (`code`) to name (`term`) for concepts named in `names`, ignoring case."""
        query = f"""SELECT code::VARCHAR, min(term) FROM concept
            WHERE {build_in_clause("lower(term)", map(str.lower, names))} GROUP BY code"""
        return dict(self._fetch_rows(query))

    def find_used_concepts(self, columns: Iterable[str]) -> dict[int, str | None]:
        """Map each concept id that occurs in `columns` to its name, or to None if it is unknown.

        Each column is given as "table.column". The id 0, OMOP's "no concept", is omitted.
        """
        union_query = " UNION ".join(
            f"SELECT DISTINCT {column} AS used_id FROM {column.partition('.')[0]}"
            for column in columns
        )
        query = f"""SELECT used_id, min(term) FROM ({union_query})
            LEFT JOIN concept ON used_id = code
            WHERE used_id != 0 GROUP BY used_id"""
        return dict(self._fetch_rows(query))

    def find_ancestors(self, descendants: Collection[int]) -> defaultdict[int, set[int]]:
        """Return the ancestor ids of each concept in `descendants`, from `concept_ancestor`."""
        ancestors = defaultdict(set)
        if descendants:  # avoid reading the large table unnecessarily
            condition = build_in_clause("descendant", descendants)
            load_lookup_table(self.database, self._reader, "concept_ancestor", condition)
            for ancestor, descendant in self._fetch_rows("FROM concept_ancestor"):
                ancestors[descendant].add(ancestor)
        return ancestors

    def fetch_unit_names(self) -> dict[int, str]:
        """Return unit names, such as "mmol/L", by OMOP concept id.

        The names are the export's standard unit codes (UCUM), plus the built-in
        `UNIT_CONCEPT_NAMES`, which take precedence.
        """
        query = """SELECT code, concept_code FROM concept
            WHERE vocabulary = 'UCUM' AND concept_code != ''"""
        names = {concept: normalize_ucum_unit(code) for concept, code in self._fetch_rows(query)}
        return names | UNIT_CONCEPT_NAMES

    def store_concept_codes(self) -> None:
        """Convert the codelists in the table `codes` to OMOP concept ids, in `concept_codes`.

        OMOP may split one concept in two: "family history of stroke" becomes the question "family
        history" and the answer "stroke". Each such pair is stored in `concept_pairs`, with a
        negative code that cannot clash with a concept id. That code is added to every codelist that
        has the original concept.

        ICD-10 codes are looked up in the vocabulary; all other codes are already concept ids. The
        columns `codelist_id`, `entry_index` and `route_rule` are copied unchanged.
        """
        codes_query = """SELECT code::BIGINT AS code, codelist_id, entry_index, route_rule
            FROM codes WHERE kind IS DISTINCT FROM 'icd10'"""
        if fetch_scalar(self.database, "SELECT count(*) FROM codes WHERE kind = 'icd10'"):
            self.load_dictionary("icd10")
            codes_query += """ UNION ALL SELECT icd10.code, codelist_id, entry_index, route_rule
                FROM codes JOIN icd10 ON codes.code = normalized_code WHERE kind = 'icd10'"""
        self.database.execute(f"CREATE TABLE concept_codes AS {codes_query}")
        # Only these two tables record questions with answers.
        has_answers = self._reader.available_tables & {"observation", "measurement"}
        self._load_mappings("SELECT code FROM concept_codes" if has_answers else None)
        self.database.execute("""
            CREATE TABLE pair_sources AS
            SELECT source, questions.target AS pair_question, answers.target AS pair_answer,
                -dense_rank() OVER (ORDER BY questions.target, answers.target) AS pair_code
            FROM (FROM concept_relationship WHERE relation = 'Maps to') AS questions
            JOIN (FROM concept_relationship WHERE relation = 'Maps to value') AS answers
                USING (source);

            CREATE TABLE concept_pairs AS SELECT DISTINCT * EXCLUDE (source) FROM pair_sources;

            INSERT INTO concept_codes SELECT pair_code, codelist_id, entry_index, route_rule
            FROM concept_codes JOIN pair_sources ON code = source""")

    def load_dictionary(self, kind: CodelistKind) -> None:
        """Create the dictionary of drug, medical or ICD-10 codes from the OMOP table `concept`.

        The corresponding values of `kind` are "drugissue", "observation" and "icd10".
        """
        if not self._has_concepts:
            raise InputError(
                f"{self._reader.export} has no table concept, which codelists need unless they "
                "contain concept ids. Add the OMOP vocabulary files to the export"
            )
        if kind == "drugissue":
            self.database.execute("""
                CREATE VIEW product_dictionary AS
                SELECT code, term,
                    if(vocabulary IN ('dm+d', 'SNOMED'), concept_code, NULL) AS concept,
                    NULL::TEXT AS substance, NULL::TEXT AS route, NULL::TEXT AS formulation
                FROM concept WHERE domain = 'Drug'""")
        elif kind == "observation":
            self._load_medical_dictionary()
        else:
            query = (
                "SELECT code, concept_code FROM concept WHERE "
                f"{build_in_clause('vocabulary', ICD10_VOCABULARIES)}"
            )
            concepts = self.database.sql(query).to_arrow_table()
            normalized_codes = [
                code and normalize_icd10(code) for code in concepts["concept_code"].to_pylist()
            ]
            store_table(
                self.database,
                "icd10",
                concepts.append_column("normalized_code", pa.array(normalized_codes, pa.string())),
            )

    def _load_medical_dictionary(self) -> None:
        """Create `medical_dictionary` from the SNOMED CT, Read and LOINC concepts.

        As in CPRD Aurum's dictionary, each Read code is given the SNOMED CT concept that it maps
        to. OMOP maps some Read codes to a pair of concepts, such as "family history" ("Maps to")
        and "stroke" ("Maps to value"). Those get no concept, as "family history" is too general.

        `code` is the OMOP concept id, and `concept_code` is the code in its original vocabulary.
        """
        read_codes_query = "SELECT code FROM concept WHERE vocabulary = 'Read'"
        self._load_mappings(
            read_codes_query
            if fetch_scalar(self.database, f"SELECT count(*) FROM ({read_codes_query})")
            else None
        )
        self.database.execute("""
            CREATE TABLE medical_dictionary AS
            SELECT source_concept.code, source_concept.term,
                if(source_concept.vocabulary = 'Read', source_concept.concept_code, NULL) AS read,
                if(source_concept.vocabulary = 'SNOMED', source_concept.concept_code,
                    mapped.concept_code) AS concept,
                if(source_concept.vocabulary = 'LOINC', source_concept.concept_code, NULL) AS loinc
            FROM concept AS source_concept LEFT JOIN (
                SELECT source, concept_code FROM concept_relationship JOIN concept ON target = code
                WHERE vocabulary = 'SNOMED' AND source NOT IN (
                    SELECT source FROM concept_relationship WHERE relation = 'Maps to value'
                )
            ) AS mapped ON source_concept.code = source
            WHERE source_concept.vocabulary IN ('SNOMED', 'Read', 'LOINC')""")

    def _load_mappings(self, sources_query: str | None) -> None:
        """Load OMOP's current "Maps to" links from the concepts that `sources_query` selects.

        They replace the table `concept_relationship`, which is left empty if the query is None.
        """
        if sources_query:
            relation_filter = "relation IN ('Maps to', 'Maps to value')"
            condition = f"{relation_filter} AND {IS_VALID} AND source IN ({sources_query})"
            load_lookup_table(self.database, self._reader, "concept_relationship", condition)
        else:  # avoid reading the large table unnecessarily
            empty_table = build_schema("concept_relationship").empty_table()
            store_table(self.database, "concept_relationship", empty_table)

    def expand_concept_set(
        self, members: list[ConceptSetMember], path: Path
    ) -> dict[str, str | None]:
        """Return the names, by concept id, of all the concepts that a concept set covers.

        As in OHDSI's ATLAS tool, descendants are added first, then source concepts that map to
        members, and exclusions are applied last. `path` is for error messages.
        """
        store_table(
            self.database, "members", pa.Table.from_pylist([vars(member) for member in members])
        )
        self._reject_snomed_codes(path)
        if any(member.with_descendants for member in members):
            condition = "ancestor IN (SELECT concept FROM members WHERE with_descendants)"
            self._add_related_concepts(
                path,
                "concept_ancestor",
                condition,
                related_column="descendant",
                member_column="ancestor",
                option="with_descendants",
            )
        if any(member.with_mapped for member in members):
            condition = f"{MAPS_TO} AND target IN (SELECT concept FROM members WHERE with_mapped)"
            self._add_related_concepts(
                path,
                "concept_relationship",
                condition,
                related_column="source",
                member_column="target",
                option="with_mapped",
            )
        query = """
            SELECT included_id::VARCHAR, min(term) FROM (
                SELECT members.concept AS included_id, set_name FROM members WHERE included_id != 0
                GROUP BY ALL HAVING NOT bool_or(is_excluded)
            ) LEFT JOIN concept ON code = included_id GROUP BY ALL"""
        return dict(self.database.execute(query).fetchall())

    def _add_related_concepts(
        self,
        path: Path,
        table: str,
        condition: str,
        related_column: str,
        member_column: str,
        option: str,
    ) -> None:
        """Add descendants or mapped concepts to `members`, the SQL table of a concept set.

        The rows of the vocabulary `table` that meet the SQL `condition` are loaded. Each member
        whose boolean column `option` is true is looked up in `member_column`, and the concepts in
        `related_column` are added. `path` is the concept set's file, for error messages.
        """
        if not load_lookup_table(self.database, self._reader, table, condition):
            raise InputError(
                f"{path} asks for {option.removeprefix('with_')} concepts, but {table} is empty or "
                f"absent in {self._reader.export}. Add that vocabulary table to the OMOP data, or "
                "list every concept id explicitly in the concept set file"
            )
        self.database.execute(f"""
            INSERT INTO members SELECT {related_column}, is_excluded, false, with_mapped, set_name
            FROM members JOIN {table} ON {member_column} = members.concept WHERE {option}""")

    def _reject_snomed_codes(self, path: Path) -> None:
        """Raise InputError if the concept set file `path` seems to list SNOMED CT codes instead.

        The two are easily confused. The test is whether the ids in the table `members` match more
        SNOMED CT codes than OMOP concept ids.
        """
        query = """SELECT count(*) FILTER (code IN (SELECT members.concept FROM members)),
                count(*) FILTER (vocabulary = 'SNOMED'
                    AND concept_code IN (SELECT members.concept::VARCHAR FROM members))
            FROM concept"""
        id_match_count, code_match_count = self._fetch_rows(query)[0]
        if code_match_count > id_match_count:
            raise InputError(
                f"{path} appears to contain SNOMED CT codes, not OMOP concept ids; set "
                "`system: snomed` and set `column` to the name of the column of codes"
            )
