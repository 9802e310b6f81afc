"""The `chariot codelist` command."""

from pathlib import Path
from typing import Annotated

import typer

from chariot.errors import InputError

commands = typer.Typer()


@commands.command()
def codelist(
    file_or_name: Annotated[
        str,
        typer.Argument(
            metavar="FILE|NAME", help="A published codelist file, or the name of a definition."
        ),
    ],
    column: Annotated[str | None, typer.Option(help="The column that contains the codes.")] = None,
    system: Annotated[
        str | None, typer.Option(help="medcodeid, prodcodeid, icd10, read, snomed or concept_id.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Keep only matching rows.")
    ] = None,
    dictionary: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The directory of code dictionaries to search."),
    ] = None,
    terms: Annotated[
        bool, typer.Option("--terms", help="Print the term beside each code of a definition.")
    ] = False,
    directory: Annotated[
        Path, typer.Option("--directory", "-d", help="The study directory, for custom definitions.")
    ] = Path(),
) -> None:
    """Print the distinct codes in a file, or those matching a definition, one per line."""
    has_file_options = column is not None or system is not None or bool(where)
    has_name_options = dictionary is not None or terms
    if has_file_options and has_name_options:
        raise InputError(
            "--column, --system and --where apply to a file, and cannot be combined with "
            "--dictionary or --terms, which apply to a definition name"
        )
    if has_file_options or (
        not has_name_options and (Path(file_or_name).is_file() or not file_or_name.isidentifier())
    ):
        _print_file(Path(file_or_name), column, system, where)
    else:
        _print_definition(file_or_name, dictionary, terms, directory)


def _print_definition(
    name: str, dictionary: Path | None, with_terms: bool, study_directory: Path
) -> None:
    """Print the clinical codes that match the codelist definition `name`, and a summary to stderr.

    `dictionary` is the directory of code dictionaries. `with_terms` adds each code's description.
    """
    from chariot.extract.codelists.preview import preview_codelist
    from chariot.study.loading import list_config_files, load_study

    if not study_directory.is_dir():
        raise InputError(f"--directory: {study_directory} is not a directory")
    result = preview_codelist(
        name,
        dictionary,
        study_directory,
        load_study(files=list_config_files(study_directory)).extraction,
    )
    lines = (
        f"{code}\t{term}\n" if with_terms else f"{code}\n" for code, term in result.terms.items()
    )
    typer.echo("".join(lines), nl=False)
    typer.echo(result.summary, err=True)


def _print_file(
    path: Path, column: str | None, system: str | None, conditions: list[str] | None
) -> None:
    """Print the codes of a codelist or OMOP concept set to stdout, and a summary to stderr.

    `system` is the coding system, such as ICD-10. `conditions` are COLUMN=VALUE row filters.
    """
    from pydantic import ValidationError

    from chariot.extract.codelists.concept_sets import read_concept_set
    from chariot.extract.codelists.readers import read_codelist
    from chariot.study.extraction import CodelistFile
    from chariot.study.loading import format_validation_errors

    filters: dict[str, list[str]] = {}
    for condition in conditions or []:
        name, separator, value = condition.partition("=")
        if not separator:
            raise InputError(f"--where {condition}: write it as COLUMN=VALUE")
        filters.setdefault(name, []).append(value)
    try:
        raw_config = {"path": path, "column": column, "system": system, "where": filters}
        file_config = CodelistFile.model_validate(raw_config)
    except ValidationError as error:
        raise InputError(f"--{format_validation_errors(error)[0]}") from None
    if members := read_concept_set(file_config):
        typer.echo(
            "\n".join(
                dict.fromkeys(str(member.concept) for member in members if not member.is_excluded)
            )
        )
        typer.echo("These are OMOP concepts, before any descendants are added.", err=True)
        return
    contents = read_codelist(file_config)
    typer.echo("\n".join(contents.codes))
    system_name = contents.system or "mixed or unknown; see --system and --where"
    summary = f"{len(contents.codes)} codes in the column {contents.column} ({system_name})."
    if contents.gold_row_count:
        summary += f" Excluded {contents.gold_row_count} rows for CPRD GOLD."
    if contents.blank_row_count:
        summary += f" Excluded {contents.blank_row_count} rows with no code."
    # Spreadsheets keep only 15 significant digits, and so corrupt longer numeric codes.
    if contents.possibly_rounded_codes and contents.possibly_rounded_codes == contents.long_codes:
        summary += (
            " Every long code has only zeros after its 15th digit, first on line "
            f"{contents.line_by_code[contents.possibly_rounded_codes[0]]}: "
            "a spreadsheet may have rounded them."
        )
    typer.echo(summary, err=True)
