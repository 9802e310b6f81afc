"""Preview the codes that one codelist definition matches in the Aurum dictionaries."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from chariot.errors import InputError
from chariot.extract.codelists.definitions import CodelistKind, read_definitions
from chariot.extract.codelists.resolver import (
    DICTIONARY_TABLES,
    MISSING_TERM,
    WITH_CHILDREN,
    CodelistResolver,
    list_code_entries,
)
from chariot.extract.codelists.sources import CodelistSources
from chariot.extract.database import connect_database
from chariot.extract.sources.aurum.delivery import AurumDelivery, find_delivery
from chariot.extract.sources.aurum.lookups import AurumVocabulary
from chariot.study.extraction import ExtractionConfig


@dataclass(frozen=True)
class CodelistPreview:
    """The codes that a codelist matches, with their descriptions (terms) and a summary line."""

    terms: dict[str, str]  # by code, in sorted order
    summary: str


def preview_codelist(
    name: str, dictionary_directory: Path | None, study_directory: Path, config: ExtractionConfig
) -> CodelistPreview:
    """Return the codes that the codelist definition `name` matches, with a summary line.

    The definition is built in or in the study directory. `dictionary_directory` contains CPRD
    Aurum's code dictionaries. It may be None only for a codelist of ICD-10 codes.
    """
    definitions = read_definitions(study_directory / config.codelists.definitions)
    if name not in definitions:
        raise InputError(_format_unknown_name_error(name, list(definitions)))
    if dictionary_directory and not dictionary_directory.is_dir():
        raise InputError(f"--dictionary: {dictionary_directory} is not a directory")
    # `delivery` is a listing of CPRD's raw files by table, and is empty if there is no directory.
    delivery = (
        find_delivery(dictionary_directory, config)
        if dictionary_directory
        else AurumDelivery(Path(), {}, [])
    )
    with connect_database(config.memory_limit, threads=1) as database:
        vocabulary_class = AurumVocabulary if dictionary_directory else _NoDictionaries
        vocabulary = vocabulary_class(database, delivery)
        sources = CodelistSources(definitions, {**definitions})
        codelist = CodelistResolver(sources, vocabulary).resolve_codelist(name)
    # A term is a code's description. It is `MISSING_TERM` for a code that the dictionary lacks, and
    # `WITH_CHILDREN` for an ICD-10 code that also matches its subcodes, as I21 matches I21.0.
    terms = {code: codelist.terms[code] for _, code in list_code_entries({name: codelist})}
    if codelist.kind in DICTIONARY_TABLES:
        files = ", ".join(
            Path(str(file)).name for file in delivery.files[DICTIONARY_TABLES[codelist.kind]]
        )
        # Listed codes that the dictionary lacks are shown too, because the extraction keeps them:
        # patient records can be newer than the dictionary.
        missing_count = list(terms.values()).count(MISSING_TERM)
        summary = f"{len(terms) - missing_count} codes in {files}"
        summary += f", and {missing_count} listed that are not there" if missing_count else ""
    else:
        parent_count = list(terms.values()).count(WITH_CHILDREN)
        summary = f"{len(terms)} ICD-10 codes, of which {parent_count} cover their children"
    return CodelistPreview(terms, f"{name}: {summary}. Source: {codelist.source}.")


class _NoDictionaries(AurumVocabulary):
    """A vocabulary that raises InputError if a codelist needs a dictionary."""

    def load_dictionary(self, kind: CodelistKind) -> None:
        """Raise InputError, because the user gave no directory of code dictionaries."""
        table = DICTIONARY_TABLES[kind].replace("_", " ")
        raise InputError(f"This codelist needs a {table}; specify its directory with --dictionary")


def _format_unknown_name_error(name: str, known_names: list[str]) -> str:
    """Return the error message for an unknown definition name, with suggestions."""
    if Path(name).is_file():
        return (
            f"{name} is a file; --dictionary and --terms require the name of a codelist definition"
        )
    lowercase_name = name.lower()
    # Most names start with an author prefix, which users often omit. Suggest names that contain
    # `name` as a word, then similar spellings, then names that contain it anywhere.
    suggestions = [
        candidate for candidate in known_names if lowercase_name in candidate.lower().split("_")
    ]
    suggestions += get_close_matches(lowercase_name, known_names, n=3, cutoff=0.7)
    suggestions += [
        candidate
        for candidate in known_names
        if len(lowercase_name) > 3 and lowercase_name in candidate.lower()
    ]
    if suggestions:
        hint = f"Did you mean {' or '.join(list(dict.fromkeys(suggestions))[:5])}?"
    else:
        hint = f"The definitions are {', '.join(sorted(known_names))}"
    return f"There is no file or definition called {name}. {hint}"
