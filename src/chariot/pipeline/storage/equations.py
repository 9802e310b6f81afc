"""Storage of a patient group's fitted equations, baseline hazards and data split."""

import json
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from chariot.analyses.families.protocols import FitResult
from chariot.analyses.group import GroupData
from chariot.cohort.split import DataSplit
from chariot.models.equation import Equation
from chariot.models.families import parse_equation
from chariot.study.step_configs import DescriptionConfig


def save_fit(group: GroupData[DescriptionConfig], directory: Path) -> None:
    """Write a patient group's equation, baseline hazards and data split to `directory`.

    The hazards file has one column per imputation. The split file records, for each patient id
    (`patid`), whether the patient is in the development set.
    """
    save_equations({"equation": group.fit_result.equation}, directory)
    hazards = pd.DataFrame(dict(enumerate(group.fit_result.baseline_hazards))).rename(columns=str)
    hazards.to_parquet(directory / "hazards.parquet")
    split = group.prepared.read_columns(["patid"]).assign(
        development=group.get_split().is_development
    )
    split.to_parquet(directory / "split.parquet", index=False)


def load_fit(directory: Path) -> tuple[DataSplit, FitResult]:
    """Read the data split and the fitted equation that `save_fit` wrote to `directory`."""
    equation = load_equations(directory)["equation"]
    split = pd.read_parquet(directory / "split.parquet", columns=["development"])
    hazards = pd.read_parquet(directory / "hazards.parquet")
    return (
        DataSplit(split["development"].to_numpy(), equation.split_cut_off),
        FitResult(equation, [hazards[column] for column in hazards]),
    )


def save_equations(equations: Mapping[str, Equation], directory: Path) -> None:
    """Write each equation to `directory/NAME.json`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, equation in equations.items():
        (directory / f"{name}.json").write_text(equation.model_dump_json(), encoding="utf-8")


def load_equations(directory: Path) -> dict[str, Equation]:
    """Read each `directory/NAME.json` as an equation, and return the equations by NAME."""
    paths = sorted(directory.glob("*.json"))
    return {path.stem: parse_equation(json.loads(path.read_bytes())) for path in paths}
