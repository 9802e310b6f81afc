"""Commands that create, check and run a study."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from chariot.errors import InputError, raise_if_errors
from chariot.files import REPLACE_RESULTS_ENV_VAR, RESOURCE_DIRECTORY, write_atomically
from chariot.targets import TARGETS

commands = typer.Typer()

ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="Configuration that overrides the study directory's."),
]
Directory = Annotated[Path, typer.Option("--directory", "-d", help="The study directory.")]


@commands.command()
def init(
    folder: Path,
    cohort: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A patient table to configure a study for.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OURS=THEIRS", help="The file's column name for patid, time or event."
        ),
    ] = None,
) -> None:
    """Create a study directory, from CHARIOT's configuration and codelists or from --cohort."""
    # Without --cohort, copy the packaged configuration, codelists and Slurm cluster profile.
    if cohort:
        return _init_from_cohort(folder, cohort, column or [])
    if column:
        raise InputError("--column requires --cohort FILE")
    patterns = ("config/**/*.yaml", "codelists/**/*.*", "profiles/slurm/*.yaml")
    sources = sorted(path for pattern in patterns for path in RESOURCE_DIRECTORY.glob(pattern))
    destinations = {source: folder / source.relative_to(RESOURCE_DIRECTORY) for source in sources}
    if existing := [destination for destination in destinations.values() if destination.exists()]:
        raise InputError(f"{existing[0]} already exists; choose a new directory")
    for source, destination in destinations.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
    print(f"Wrote {folder}. Edit its config/config.yaml, then use chariot check and chariot run.")
    return None


def _init_from_cohort(directory: Path, cohort: Path, column_options: list[str]) -> None:
    """Write a `config/config.yaml` inferred from the columns of the `cohort` file.

    Each of `column_options` maps a standard column name to the file's, as in "time=rfstime".
    """
    from chariot.cohort.inputs.config_template import REQUIRED_COLUMNS, generate_study_config

    if (path := directory / "config" / "config.yaml").exists():
        raise InputError(f"{path} already exists; choose a new directory")
    columns = {}
    for option in column_options:
        standard_name, _, source_name = option.partition("=")
        columns[standard_name] = source_name
    if not all(
        standard_name in REQUIRED_COLUMNS and source_name
        for standard_name, source_name in columns.items()
    ):
        raise InputError(f"--column takes one of {', '.join(REQUIRED_COLUMNS)}, as in time=rfstime")
    text, notes = generate_study_config(
        cohort, os.path.relpath(cohort.resolve(), directory.resolve()), columns
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}.", *notes, "Edit it, then use chariot check and chariot run.", sep="\n")


@commands.command()
def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[TARGET]...")] = None,
    configfile: ConfigFiles = None,
    directory: Directory = Path(),
) -> None:
    """Check the configuration, data and codelists, and list every error that would stop a run."""
    # `targets` name the analyses to check, as for `chariot run`; "all" is the main study.
    from chariot.workflow.checks import check_targets
    from chariot.workflow.configuration import load_directory_study

    study = load_directory_study(directory, configfile or [])
    os.chdir(directory)
    result = check_targets(study, targets or ["all"])
    print(*result.notes, sep="\n", flush=True)
    raise_if_errors(result.errors)
    print("No problems found.")


@commands.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    epilog=f"Targets: all (the study, which is the default), {', '.join(TARGETS)} and figures.",
)
def run(
    context: typer.Context,
    configfile: ConfigFiles = None,
    directory: Directory = Path(),
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace results that were computed from other data.")
    ] = False,
) -> None:
    """Run the workflow: chariot run [TARGET ...] [Snakemake's options].

    Uses all cores unless --cores N is given.
    """
    # This wraps Snakemake's command line, and adds defaults for the options that were not given.
    from chariot.workflow.forkserver import enable_forkserver

    arguments = list(context.args)
    arguments += [
        "--snakefile",
        str(RESOURCE_DIRECTORY / "Snakefile"),
        "--directory",
        str(directory.resolve()),
    ]
    if not any(
        argument.startswith(("--cores", "-c", "--jobs", "-j", "--profile"))
        for argument in context.args
    ):
        arguments += ["--cores", "all"]
    if not any(argument.startswith("--logger") for argument in context.args):
        arguments += ["--logger", "chariot"]
    if replace:
        os.environ[REPLACE_RESULTS_ENV_VAR] = "1"
    _ensure_writable_cache(directory)
    # Start jobs from a process with the libraries already imported. A dry run starts no jobs.
    if not {"-n", "--dry-run", "--dryrun"} & set(arguments):
        enable_forkserver()
    from snakemake.cli import main

    from chariot.study.loading import read_config_file

    for path in configfile or []:
        read_config_file(path)  # Snakemake would report invalid YAML with a traceback
    files = [str(path.resolve()) for path in configfile or []]
    main(arguments + (["--configfile", *files] if files else []))


def _ensure_writable_cache(directory: Path) -> None:
    """Move the Snakemake, numba and Matplotlib caches into `directory` if the default is read-only.

    Home directories are often read-only on clusters.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    existing_ancestor = next(path for path in (cache, *cache.parents) if os.path.exists(path))  # noqa: PTH110
    if not os.access(existing_ancestor, os.W_OK):
        local_cache = str(directory.resolve() / ".snakemake" / "cache")
        os.environ |= {"XDG_CACHE_HOME": local_cache, "MPLCONFIGDIR": local_cache}
