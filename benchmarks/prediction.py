"""Time `chariot predict`, `chariot.predict` and the calculator, each against a baseline.

    python benchmarks/prediction.py MODEL.json [--people 1000000]

MODEL.json is a run's model, or the published one from `chariot import-model`.
"""

import argparse
import http.client
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from measurement import time_call

import chariot
from chariot.models.prediction_input import HEIGHT, list_required_columns
from chariot.models.study_model import StudyModel

SCENARIOS = ["statin", "weight_loss=5", "smoking_cessation,sbp=-10"]
CHARIOT_COMMAND = [sys.executable, "-m", "chariot"]


def simulate_people(model: StudyModel, count: int) -> pd.DataFrame:
    """Simulate `count` people with random valid values of the model's inputs."""
    rng = np.random.default_rng(1)
    people = {"patid": np.arange(count) + 10**12}  # 13-digit patient ids
    for column in (*list_required_columns(model), HEIGHT):
        if column.levels:
            people[column.name] = rng.choice(np.array(column.levels, object), count)
        elif column.type == "flag":  # binary, with a prevalence of 5%
            people[column.name] = (rng.random(count) < 0.05).astype(np.int8)
        else:
            low, high = column.range or (0, 1)
            people[column.name] = rng.uniform(low, high, count).round(2).clip(low, high)
    return pd.DataFrame(people)


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    median_seconds, _ = time_call(function, repeats)
    return median_seconds


def time_subprocess(command: list, repeats: int) -> float:
    """Return the median seconds of `repeats` executions of `command`, discarding its output."""
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return measure_median_seconds(lambda: subprocess.run(command, check=True, **redirects), repeats)


def print_result(
    label: str, seconds: float, time_goal: str, baseline_label: str, baseline_seconds: float
) -> None:
    """Print one row of the Markdown table that compares chariot's times with the baselines'."""
    print(
        f"| {label} | {seconds:.3f} | {time_goal} | {baseline_label} | {baseline_seconds:.3f} |",
        flush=True,
    )


def time_command(model_file: Path, people: pd.DataFrame, time_goal: str, repeats: int) -> None:
    """Time `chariot predict` on a CSV file, against starting Python and reading that file.

    `time_goal` is only printed beside the result.
    """
    options = [argument for scenario in SCENARIOS for argument in ("--scenario", scenario)]
    if chariot.load_model(model_file).is_lifetime:
        options += ["--to-age", "90"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "people.csv"
        pa.csv.write_csv(pa.table(people), path)
        chariot_command = [*CHARIOT_COMMAND, "predict", "--model", model_file, path, *options]
        baseline_command = [
            sys.executable,
            "-c",
            "import pandas, sys; pandas.read_csv(sys.argv[1])",
            path,
        ]
        seconds = time_subprocess(chariot_command, repeats)
        baseline_seconds = time_subprocess(baseline_command, repeats)
    label = f"Command, {len(people):,} people, 3 scenarios"
    print_result(label, seconds, time_goal, "Start Python, pandas.read_csv", baseline_seconds)


def time_function(model: StudyModel, people: pd.DataFrame, repeats: int) -> None:
    """Time `chariot.predict` against `model.predict_risk`, which skips input validation."""
    seconds = measure_median_seconds(lambda: chariot.predict(model, people, SCENARIOS), repeats)
    unvalidated_seconds = measure_median_seconds(lambda: model.predict_risk(people), repeats)
    label = f"chariot.predict, {len(people):,} people, 3 scenarios"
    # The "risk layer" is the prediction model without any intervention effects.
    print_result(
        label,
        seconds,
        time_goal="",
        baseline_label="The risk layer alone, unchecked",
        baseline_seconds=unvalidated_seconds,
    )


def time_page(model_file: Path, person: pd.Series) -> None:
    """Time a form submission to a local calculator server, against fetching a static file."""
    # Four interventions and their combination make five scenarios. A `do-` field selects an
    # intervention, and a `target-` field sets a risk factor's goal.
    interventions = {
        "do-statin": 1,
        "do-smoking_cessation": 1,
        "do-weight_loss": 1,
        "target-sbp": 130,
    }
    form = urlencode({**person, **interventions, "amount-weight_loss": 5, "horizon-years": 10})
    command = [*CHARIOT_COMMAND, "serve", "--model", model_file, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            # The server's first line of output is its URL; extract the host and port.
            connection = http.client.HTTPConnection(
                re.findall("//(.*?)/", server.stdout.readline())[0]
            )

            def fetch(*request: str) -> bytes:
                connection.request(*request)
                return connection.getresponse().read()

            # Check that the page shows the combined result of the interventions, and not an error.
            assert b"All of these together" in fetch("POST", "/", form)
            seconds = measure_median_seconds(lambda: fetch("POST", "/", form), repeats=30)
            static_seconds = measure_median_seconds(
                lambda: fetch("GET", "/static/calculator.css"), repeats=30
            )
        finally:
            server.terminate()
    print_result(
        "Page update, 5 scenarios",
        seconds,
        time_goal="0.1",
        baseline_label="A static file",
        baseline_seconds=static_seconds,
    )


def main() -> None:
    """Print the timings for one person and for many, beside the time goals in seconds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--people", type=int, default=1_000_000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # suppress prediction notes
    model = chariot.load_model(arguments.model)
    people = simulate_people(model, arguments.people)
    # "Aim" is the time goal, and "Peer" is the baseline task that chariot is compared with.
    print("| Work | Seconds | Aim | Peer | Seconds |\n|---|---|---|---|---|")
    time_command(arguments.model, people[:1], time_goal="1.5", repeats=5)
    time_command(arguments.model, people, time_goal="10 a million", repeats=1)  # per million people
    time_function(model, people[:1], repeats=20)
    time_function(model, people, repeats=1)
    time_page(arguments.model, people.iloc[0])


if __name__ == "__main__":
    main()
