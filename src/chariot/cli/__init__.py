"""The `chariot` command. Each command imports its libraries only when it runs."""

import logging
import sys

import typer

from chariot.cli import codelists, prediction, studies
from chariot.errors import InputError
from chariot.startup import configure_gc

app = typer.Typer(
    help="Models of risk, and of risk under intervention. For research; not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (studies, codelists, prediction):
    app.add_typer(module.commands)


def main() -> None:
    """Run the command line, reporting input and file errors without a traceback."""
    configure_gc()
    logger = logging.getLogger("chariot")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
