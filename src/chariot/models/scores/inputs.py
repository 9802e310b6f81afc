"""Derive the inputs of published equations from a cohort's predictors."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd

from chariot.cohort.inputs.units import CHOLESTEROL_MGDL_PER_MMOL, format_range_error
from chariot.cohort.patients import Cohort
from chariot.errors import InputError
from chariot.models.scores.equation import PublishedEquation
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.study.step_configs import FitConfig

CREATININE_UMOL_PER_MGDL = 88.4


class MissingScoreInputError(InputError):
    """An input that an equation requires cannot be derived from the cohort."""


class ScoreInputBuilder:
    """Derives published equations' inputs, by name, from one imputed cohort."""

    def __init__(
        self,
        cohort: Cohort,
        study: FitConfig,
        region: str = "low",
        black_levels: Collection[str] = (),
    ) -> None:
        """Define how to derive each equation input that is not simply a column of `cohort`.

        `region` is the SCORE2 risk region. `black_levels` are the ethnicity levels that the Pooled
        Cohort Equations treat as black.
        """
        self._cohort = cohort
        self._study = study
        self._black_levels = black_levels
        self._builders: dict[str, Callable[[], object]] = {
            "smoker": lambda: self.compute_indicator("smoking", "current"),
            "diabetes": lambda: self.compute_indicator("diabetes"),
            "bp_treated": lambda: self._select_treated(
                flag="antihypertensives", exposure="antihypertensive"
            ),
            "statin": lambda: self._select_treated(flag="statins", exposure="statin"),
            "tc_mmol": self._compute_total_cholesterol,
            "hdl_mmol": lambda: self._get_lipid_mmol("hdl"),
            "tc_mgdl": lambda: self._compute_total_cholesterol() * CHOLESTEROL_MGDL_PER_MMOL,
            "hdl_mgdl": lambda: self._get_lipid_mmol("hdl") * CHOLESTEROL_MGDL_PER_MMOL,
            "egfr": self._compute_egfr,
            "race": self._derive_race,
            "region": lambda: region,
        }

    def __getitem__(self, name: str) -> Any:
        """Return the equation input `name`, derived if necessary, or else the cohort's column."""
        return self._builders[name]() if name in self._builders else self.get_column(name)

    def build_frame(self, equation: PublishedEquation) -> pd.DataFrame:
        """Return the equation's inputs, with one row per patient.

        Raise if an input's median is outside its valid range, which suggests the wrong unit.
        """
        values = {column.name: self[column.name] for column in equation.inputs}
        people = pd.DataFrame(values, self._cohort.patients.index)
        for column in equation.inputs:
            median = people[column.name].median() if column.range else np.nan
            if column.range and not column.range[0] <= median <= column.range[1]:
                raise MissingScoreInputError(
                    f"most of {column.name} {format_range_error(column, median)}"
                )
        return people

    def get_column(self, name: str) -> pd.Series:
        """Return predictor `name`, raising `MissingScoreInputError` if absent or incomplete."""
        if not self._has_column(name):
            raise MissingScoreInputError(f"it needs {name}, which is not among the predictors")
        if self._cohort.patients[name].hasnans:
            raise MissingScoreInputError(
                f"it needs {name}, which has missing values that were not imputed"
            )
        return self._cohort.patients[name]

    def compute_indicator(self, name: str, level: str | None = None) -> BoolArray:
        """Return the mask of patients for whom the binary predictor `name` is true.

        For a categorical predictor, select `level` or, by default, every non-reference level.
        """
        values = self.get_column(name)
        levels = self._study.columns[name].levels
        if not levels:
            return values.to_numpy() > 0
        if level and level not in levels:
            raise MissingScoreInputError(f"it needs {name} to have the level {level}")
        return (values == level if level else values != levels[0]).to_numpy()

    def _has_column(self, name: str) -> bool:
        """Return whether `name` is both a declared predictor and a column of the cohort."""
        return name in self._study.columns and name in self._cohort.patients

    def _select_treated(self, flag: str, exposure: str) -> BoolArray:
        """Return the mask of patients who are on a treatment at baseline.

        Use the binary predictor named `flag` if the cohort has it. Otherwise look up the treatment
        named `exposure` in the table of treatment starts and stops (`changes`).
        """
        if self._has_column(flag) or not (self._cohort.changes["exposure"] == exposure).any():
            return self.compute_indicator(flag)  # raises if the predictor is absent too
        follow_up = self._cohort.build_treatment_follow_up(self._study.model.log_hazard_ratios)
        return follow_up.starting_status[exposure] > 0

    def _is_in_mgdl(self, name: str) -> bool:
        return (self._study.columns[name].unit or "").casefold() == "mg/dl"

    def _get_lipid_mmol(self, name: str) -> pd.Series:
        """Return the cholesterol predictor `name` in mmol/L, converting it if it is in mg/dL."""
        return self.get_column(name) / (CHOLESTEROL_MGDL_PER_MMOL if self._is_in_mgdl(name) else 1)

    def _compute_total_cholesterol(self) -> pd.Series:
        """Return total cholesterol in mmol/L, derived from non-HDL or the HDL ratio if present."""
        if self._has_column("nonhdl"):
            return self._get_lipid_mmol("nonhdl") + self._get_lipid_mmol("hdl")
        if self._has_column("cholhdl_ratio") and not self._has_column("cholesterol"):
            return self.get_column("cholhdl_ratio") * self._get_lipid_mmol("hdl")
        return self._get_lipid_mmol("cholesterol")

    def _compute_egfr(self) -> pd.Series | FloatArray:
        """Return the cohort's eGFR column, or else the CKD-EPI estimate from creatinine."""
        if self._has_column("egfr"):
            return self.get_column("egfr")
        creatinine = self.get_column("creatinine").to_numpy()
        creatinine = creatinine / (
            1 if self._is_in_mgdl("creatinine") else CREATININE_UMOL_PER_MGDL
        )
        return compute_ckd_epi_egfr(
            creatinine, self.get_column("age").to_numpy(), self.compute_indicator("sex", "female")
        )

    def _derive_race(self) -> pd.Categorical:
        """Map ethnicity to "black" for the configured levels, and to "white" for all others."""
        is_black = self.get_column("ethnicity").isin(self._black_levels)
        return pd.Categorical.from_codes(is_black.astype(int), ["white", "black"])


def compute_ckd_epi_egfr(
    creatinine_mgdl: FloatArray, age: FloatArray, is_female: BoolArray
) -> FloatArray:
    """Return the CKD-EPI creatinine eGFR in mL/min/1.73 m² (Inker et al., 2021)."""
    ratio = creatinine_mgdl / np.where(is_female, 0.7, 0.9)
    power = np.where(ratio > 1, -1.2, np.where(is_female, -0.241, -0.302))
    return 142 * ratio**power * 0.9938**age * np.where(is_female, 1.012, 1)
