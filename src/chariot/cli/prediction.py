"""Commands that use a saved model or a published score."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chariot.errors import InputError, raise_if_errors

if TYPE_CHECKING:
    from chariot.models.study_model import StudyModel

commands = typer.Typer()

ModelFile = Annotated[
    Path, typer.Option(metavar="M.json", help="A run's model.json, or one from import-model.")
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="F.yaml", help="Configuration whose `interventions` extend the model's."),
]


@commands.command("import-model")
def import_model(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="EQUATION.yaml|DIR",
            help="A published Cox equation, or the directory of CHARIOT's six .rds files.",
        ),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT.json")],
) -> None:
    """Convert a published Cox equation, or the CHARIOT authors' R files, to a model file."""
    if out.is_dir() or out.suffix.lower() != ".json":
        raise InputError(f"{out}: the output must be a file name that ends in .json")
    if not source.exists():
        raise InputError(f"{source} does not exist; give an equation file or a directory")
    if source.suffix.lower() == ".rds":
        raise InputError(f"{source}: give the directory that contains all six .rds files")
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the input equation file; choose another output path")
    message = (
        _import_rds_directory(source, out) if source.is_dir() else _import_equation(source, out)
    )
    typer.echo(f"Wrote {out}. {message}", err=True)


def _import_rds_directory(directory: Path, output_path: Path) -> str:
    """Convert the published CHARIOT model's R data files (.rds), and return a notice to print."""
    from chariot.models.rds_import import import_published_model

    import_published_model(directory).save(output_path)
    return "It contains the authors' model, which has no licence for redistribution."


def _import_equation(path: Path, output_path: Path) -> str:
    """Convert an equation's YAML file to a model file, and return a notice for the user."""
    from chariot.models.equation_file import import_equation

    model = import_equation(path)
    model.save(output_path)
    coverage = f" It covers {model.format_horizons()}." if model.has_horizon else ""
    message = f"It predicts the {model.estimand}.{coverage}"
    message += "\nCheck it against a risk reported in the paper."
    if unbounded := [
        predictor.name
        for predictor in model.predictors
        if predictor.type == "number" and not predictor.range
    ]:
        message += f"\nNo `range` is set, so unit errors are undetected in: {', '.join(unbounded)}."
    return message


@commands.command()
def predict(
    model: ModelFile,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE.csv", help="Predictor values, as CSV or Parquet.")
    ] = None,
    years: Annotated[
        list[str] | None,
        typer.Option(
            metavar="Y",
            help='The horizon, in years or with a unit, as in "30 days". Repeatable, or '
            "comma-separated. A logistic model takes none.",
            show_default="10",
        ),
    ] = None,
    to_age: Annotated[
        float | None,
        typer.Option(
            metavar="AGE", help="With a lifetime model: risk and event-free years up to this age."
        ),
    ] = None,
    interval: Annotated[
        bool, typer.Option("--interval", help="Add 95% confidence limits to each risk.")
    ] = False,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            metavar="S",
            help="An intervention or risk factor change, as listed by --template. Repeatable.",
        ),
    ] = None,
    fill_missing: Annotated[
        bool,
        typer.Option("--fill-missing", help="Impute missing values with the model's means."),
    ] = False,
    notes: Annotated[
        bool, typer.Option("--notes", help="Add a column of the notes on each row.")
    ] = False,
    template: Annotated[
        bool,
        typer.Option(
            "--template", help="Print the model's columns, scenarios, estimand and horizons."
        ),
    ] = False,
    configfile: ConfigFile = None,
) -> None:
    """Write each person's current risk and risk under each scenario, as CSV."""
    from chariot.io.csv_writer import write_csv
    from chariot.models.prediction import build_prediction_table, predict_scenarios

    risk_model = _load_configured_model(model, configfile)
    if template:
        return _print_template(risk_model, scenario or [])
    if file is None:
        raise InputError("missing argument FILE.csv; --template prints the required columns")
    if interval:
        risk_model.require_intervals()
    horizons = [horizon for option in years or [] for horizon in option.split(",")]
    results = predict_scenarios(
        risk_model, file, scenario or [], horizons or None, fill_missing, to_age
    )
    table = results[0].people.table
    raise_if_errors(table.source.list_missing_column_errors(["patid"]))
    assert table.ids is not None
    table.raise_for_rows("patid", "is empty", (table.ids == "").to_numpy(bool))
    predictions = build_prediction_table(
        results,
        with_years=len(horizons) > 1,
        with_interval=interval,
        with_filled=fill_missing,
        with_notes=notes,
    )
    return write_csv(predictions, sys.stdout.buffer)


@commands.command()
def serve(
    model: ModelFile,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    configfile: ConfigFile = None,
) -> None:
    """Serve the risk calculator on localhost."""
    try:
        from chariot.app.server import run_server
    except ModuleNotFoundError as error:
        raise InputError(
            f"the calculator needs {error.name}; install chariot with its `app` extra"
        ) from None
    run_server(_load_configured_model(model, configfile), port)


def _load_configured_model(path: Path, configfile: Path | None) -> StudyModel:
    """Load a model and apply the `interventions` section of `configfile`, if given."""
    from chariot.models.loading import load_model
    from chariot.models.prediction import override_interventions
    from chariot.study.loading import read_config_file

    model = load_model(path)
    if configfile is None:
        return model
    overrides = read_config_file(configfile).get("interventions")
    if not isinstance(overrides, dict):
        raise InputError(f"{configfile} has no `interventions:` section")
    return override_interventions(model, overrides)


def _print_template(model: StudyModel, scenarios: list[str]) -> None:
    """Print a CSV header to stdout, and the columns, scenarios, estimand and horizons to stderr.

    `patid` is the patient id. Height is required if a scenario needs it: weight loss, for example,
    is converted to a change in BMI.
    """
    from chariot.models.prediction_input import (
        HEIGHT,
        format_allowed_values,
        list_optional_columns,
        list_required_columns,
    )
    from chariot.models.scenario_parsing import (
        DELAY_KEYWORD,
        list_scenario_examples,
        parse_scenario,
    )
    from chariot.models.scenarios import build_null_scenario

    required = list_required_columns(model)
    parsed_scenarios = [parse_scenario(text, model) for text in scenarios]
    if any(scenario.needs_height for scenario in parsed_scenarios):
        required.append(HEIGHT)
    optional = [column for column in list_optional_columns(model) if column not in required]
    typer.echo(",".join(["patid", *(column.name for column in required)]))
    sections = {
        # Omit a title that only repeats the column's name.
        "Columns": {
            predictor.name: f"{predictor.title}: {format_allowed_values(predictor)}".removeprefix(
                f"{predictor.name}: "
            )
            for predictor in required
        },
        "Optional columns": {
            predictor.name: f"{predictor.title}: {format_allowed_values(predictor)}"
            for predictor in optional
        },
        "Scenarios, which commas combine": list_scenario_examples(
            build_null_scenario(model).interventions
        ),
    }
    # A lifetime model with modifiable risk factors can also delay the start of a scenario.
    if model.age_range and model.interventions.factors:
        sections["Scenarios, which commas combine"][f"{DELAY_KEYWORD}=N"] = "Begin N years from now"
    for heading, entries in sections.items():
        lines = [f"  {name:<24} {description}" for name, description in entries.items()]
        if lines:
            typer.echo("\n".join([f"\n{heading}:", *lines]), err=True)
    typer.echo(f"\nPredicts: {model.estimand}", err=True)
    if model.has_horizon:
        options = "--years or --to-age" if model.age_range else "--years"
        typer.echo(f"Horizons, for {options}: {model.format_horizons()}", err=True)


@commands.command()
def score(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="framingham2008_lipid, framingham2008_bmi, pce2013, score2, score2_op,"
            " prevent_base or framingham2000_recurrent.",
        ),
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE.csv", help="Predictor values, as CSV or Parquet.")
    ] = None,
    template: Annotated[
        bool, typer.Option("--template", help="Print the columns that the equation needs.")
    ] = False,
) -> None:
    """Write each person's risk from a published equation, as CSV."""
    from chariot.io.csv_writer import write_csv
    from chariot.models import scores

    equation = scores.find_equation(name)
    if template:
        from chariot.models.prediction_input import format_allowed_values

        typer.echo(",".join(["patid", *(column.name for column in equation.inputs)]))
        lines = [
            f"\n{equation.title} ({equation.citation})",
            f"For {equation.population}.\n\nColumns:",
            *(
                f"  {predictor.name:<15} {predictor.title}: {format_allowed_values(predictor)}"
                for predictor in equation.inputs
            ),
            "\nRisks:",
            *(
                f"  {equation.format_column_name(outcome, years):<15} {outcome.definition}"
                for outcome in equation.outcomes
                for years in outcome.years
            ),
        ]
        typer.echo("\n".join(lines), err=True)
    elif file is None:
        raise InputError("missing argument FILE.csv; --template prints the required columns")
    else:
        write_csv(scores.score(name, file), sys.stdout.buffer)
