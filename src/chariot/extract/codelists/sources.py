"""Locate each codelist: a configured file, a file in a directory, or a definition."""

from dataclasses import dataclass, field
from pathlib import Path

from chariot.errors import InputError
from chariot.extract.codelists.definitions import CodelistDefinition, read_definitions
from chariot.study.extraction import CodelistFile, ExtractionConfig

# File name suffixes used by the CHARIOT authors, in order of preference.
FILE_NAME_SUFFIXES = ("_medcodeid", "_prodcodeid", "", "_snomed")
EXTENSIONS = (".csv", ".txt", ".tsv", ".dta", ".json")
WORKBOOK_EXTENSIONS = (".xlsx", ".xls")  # used only if no other format is present
CODELIST_ALIASES = {"uom_exclusion_icd": "exclusion_icd"}  # alternative names used by the authors


@dataclass
class CodelistSources:
    """The file or definition selected for each codelist, and any lookup errors."""

    # including unused ones
    definitions: dict[str, CodelistDefinition] = field(default_factory=dict)
    sources: dict[str, CodelistFile | CodelistDefinition] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        """The existing files that supply the selected codelists or their definitions."""
        return sorted({source.path for source in self.sources.values() if source.path.is_file()})


def find_codelist_sources(config: ExtractionConfig, is_synthetic: bool) -> CodelistSources:
    """Select a file or definition for each codelist in use. Errors are collected in the result.

    The order of preference is:

    1. a file named in the settings;
    2. a file in `codelists.folder`;
    3. a definition, which selects codes by rules and may include other codelists.

    The built-in definitions are called "portable". They have had no clinical review, so on real
    data the user must allow them with `codelists.portable`.
    """
    codelists_config = config.codelists
    try:
        result = CodelistSources(read_definitions(codelists_config.definitions))
    except InputError as error:
        return CodelistSources(errors=[str(error)])
    for key, directory in [
        ("folder", codelists_config.folder),
        ("definitions", codelists_config.definitions),
    ]:
        # The default directory of definitions, `codelists`, need not exist.
        if (
            directory
            and not directory.is_dir()
            and (key, directory) != ("definitions", Path("codelists"))
        ):
            return CodelistSources(
                errors=[f"extraction.codelists.{key}: {directory} is not a directory"]
            )
    candidate_paths = sorted(codelists_config.folder.rglob("*")) if codelists_config.folder else []
    candidate_paths = [
        path for path in candidate_paths if path.suffix.lower() in EXTENSIONS + WORKBOOK_EXTENSIONS
    ]
    pending_names = [name for group in config.codelist_groups for name in group]
    visited_names = set()
    for name in pending_names:  # grows during the loop, when a definition includes other codelists
        if name in visited_names:
            continue
        visited_names.add(name)
        if file := codelists_config.files.get(name) or _find_codelist_file(
            name, candidate_paths, result.errors
        ):
            result.sources[name] = file
        elif name in result.definitions:
            result.sources[name] = result.definitions[name]
            pending_names += result.definitions[name].includes
        else:
            result.errors.append(
                f"There is no codelist {name}; specify its file under extraction.codelists.files"
            )
    result.errors += [
        f"extraction.codelists.files: the study uses no codelist named {name}"
        for name in codelists_config.files
        if name not in visited_names and name not in result.definitions
    ]
    used_definitions = {
        name: source
        for name, source in result.sources.items()
        if isinstance(source, CodelistDefinition)
    }
    portable_names = sorted(
        name for name, definition in used_definitions.items() if definition.is_builtin
    )
    names_in_folder = (
        result.sources.keys() - used_definitions.keys() - codelists_config.files.keys()
    )
    if codelists_config.folder and not names_in_folder:
        result.errors.append(
            f"extraction.codelists.folder: {codelists_config.folder} contains no codelist that "
            "the study uses; files are named like edh_af_medcodeid.csv"
        )
    allows_portable = (
        is_synthetic if codelists_config.portable is None else codelists_config.portable
    )
    if portable_names and not allows_portable:
        result.errors.append(
            "Choose the codelists: the built-in portable definitions have had no clinical "
            "review. Specify your own under extraction.codelists.files or .folder, or accept the "
            "built-in ones for the rest with extraction.codelists.portable: true. These have no "
            f"file: {', '.join(portable_names)}"
        )
    return result


def _find_codelist_file(name: str, paths: list[Path], errors: list[str]) -> CodelistFile | None:
    """Find the file for codelist `name` in `paths`, appending to `errors` if it is ambiguous.

    The file is named `name`, possibly with a suffix such as "_medcodeid", or has a known alias.
    If several files match, prefer those in a directory named `analysis`. If several still match,
    prefer those that are not Excel workbooks.
    """
    for stem in [f"{name}{suffix}" for suffix in FILE_NAME_SUFFIXES] + [CODELIST_ALIASES.get(name)]:
        candidates = [path for path in paths if path.stem.lower() == stem]
        candidates = [path for path in candidates if path.parent.name == "analysis"] or candidates
        candidates = [
            path for path in candidates if path.suffix.lower() not in WORKBOOK_EXTENSIONS
        ] or candidates
        if len(candidates) > 1:
            errors.append(
                f"The codelist {name} could be {candidates[0]} or {candidates[1]}; "
                "specify one under extraction.codelists.files"
            )
        if candidates:
            return CodelistFile(path=candidates[0])
    return None
