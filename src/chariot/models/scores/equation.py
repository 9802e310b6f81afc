"""Representation and evaluation of published risk equations.

Each equation computes a linear predictor with stratum-specific coefficients, and a link converts it
to a risk. No value is rounded, clipped or imputed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.links import from_cloglog
from chariot.study.cohort import Predictor

ByStratum = tuple[float, ...]  # one constant for each of an equation's strata, in their order


def _encode_category(people: pd.DataFrame, name: str, levels: tuple[str, ...]) -> NDArray:
    """Return the index in `levels` of each value of column `name`, rejecting other values."""
    codes = pd.Categorical(people[name], levels).codes
    if (codes < 0).any():
        raise InputError(f"{name} has values that are missing or not among {', '.join(levels)}")
    return codes


@dataclass(frozen=True)
class ProportionalHazardsLink:
    """risk = 1 - survival ^ exp(linear predictor - mean), recalibrated by region if specified."""

    mean: ByStratum
    survival: Mapping[int, ByStratum]  # by horizon in years
    # By region, the recalibration intercepts and slopes on the cloglog scale.
    regions: Mapping[str, tuple[ByStratum, ByStratum]] = field(default_factory=dict)

    @property
    def years(self) -> tuple[int, ...]:
        """The prediction horizons, in years, for which a baseline survival is published."""
        return tuple(self.survival)

    def predict_risk(
        self, linear_predictor: FloatArray, stratum: NDArray, years: int, people: pd.DataFrame
    ) -> FloatArray:
        """Return the risk at `years` from the baseline survival of each person's `stratum`.

        If the equation has `regions`, the log cumulative hazard is then recalibrated linearly with
        the intercept and slope of the person's region and stratum.
        """
        # `survival` is for a person whose linear predictor equals the stratum's `mean`.
        log_baseline_by_stratum = np.log(-np.log(self.survival[years])) - self.mean
        log_hazard = log_baseline_by_stratum[stratum] + linear_predictor
        if self.regions:
            region = _encode_category(people, "region", tuple(self.regions))
            recalibration = np.array(list(self.regions.values()))  # shape (regions, 2, strata)
            intercept, slope = recalibration[region, :, stratum].T
            log_hazard = intercept + slope * log_hazard
        return from_cloglog(log_hazard)


@dataclass(frozen=True)
class WeibullLink:
    """Weibull accelerated failure time model: a higher linear predictor means a lower risk."""

    scale: ByStratum
    years: tuple[int, ...]

    def predict_risk(
        self, linear_predictor: FloatArray, stratum: NDArray, years: int, people: pd.DataFrame
    ) -> FloatArray:
        """Return the Weibull risk at `years`; `linear_predictor` is on the log time scale."""
        return from_cloglog((np.log(years) - linear_predictor) / np.take(self.scale, stratum))


@dataclass(frozen=True)
class LogisticLink:
    """Logistic model: the linear predictor is the log odds of an event by a single horizon."""

    years: tuple[int]

    def predict_risk(
        self, linear_predictor: FloatArray, stratum: NDArray, years: int, people: pd.DataFrame
    ) -> FloatArray:
        """Return the inverse logit of `linear_predictor`; other links need the other arguments."""
        return 1 / (1 + np.exp(-linear_predictor))


@dataclass(frozen=True)
class Endpoint:
    """An outcome of a published equation, with its coefficients and link.

    Attributes
    ----------
    name : str
        Short name, such as ``"ascvd"``.
    definition : str
        The events that the outcome includes.
    competing : bool
        True if death from other causes is a competing event; False if it is censored.
    coefficients : mapping of str to tuple of float
        For each term, one coefficient per stratum, which is 0 if the stratum lacks the term.
        Interactions are factor names joined by ``" * "``.
    link : ProportionalHazardsLink, WeibullLink or LogisticLink
        Converts the linear predictor to a risk.
    """

    name: str
    definition: str
    competing: bool
    coefficients: Mapping[str, ByStratum]
    link: ProportionalHazardsLink | WeibullLink | LogisticLink

    @property
    def years(self) -> tuple[int, ...]:
        """The prediction horizons, in years."""
        return self.link.years


@dataclass(frozen=True)
class PublishedEquation:
    """A published risk equation.

    Its methods take a data frame of complete `inputs`, with exactly their names and units.

    Attributes
    ----------
    name : str
        Key in ``EQUATIONS``.
    title : str
        Display name.
    citation : str
        Source publication.
    population : str
        Description of the target population. The inputs do not identify previous CVD.
    ages : tuple of int
        Minimum and maximum eligible age in completed years, inclusive.
    inputs : tuple of Predictor
        Required columns. Their ranges are plausibility limits, for detecting input errors.
    by : mapping of str to tuple of str
        Stratifying variables and their levels. Each combination is a stratum.
    factors : mapping of str to callable
        Transformations of the inputs, such as logarithms or centred values, used in the terms.
    outcomes : tuple of Endpoint
        The predicted outcomes.
    primary_prevention : bool
        Whether the equation is for people without previous CVD.
    excludes : tuple of str
        Binary inputs that make a person ineligible.
    ranges : mapping of str to tuple of float
        The input ranges for which the authors recommend the equation.
    """

    name: str
    title: str
    citation: str
    population: str
    ages: tuple[int, int]
    inputs: tuple[Predictor, ...]
    by: Mapping[str, tuple[str, ...]]
    factors: Mapping[str, Callable[[pd.DataFrame], object]]
    outcomes: tuple[Endpoint, ...]
    primary_prevention: bool = True
    excludes: tuple[str, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def strata(self) -> list[str]:
        """The stratum names, such as ``"white female"``, in the order of the coefficients."""
        return [" ".join(levels) for levels in product(*self.by.values())]

    def stratum(self, people: pd.DataFrame) -> NDArray:
        """Return each person's index in `strata`.

        Parameters
        ----------
        people : DataFrame
            Complete `inputs`. A level that has no stratum is treated as the first level.

        Returns
        -------
        ndarray of int, shape (people,)
        """
        declared_levels = {column.name: column.levels for column in self.inputs}
        stratum_index = np.zeros(len(people), np.intp)
        # `by` maps each stratifying variable, such as sex, to its levels that have a stratum.
        for name, levels in self.by.items():
            level_index_by_code = np.array(
                [levels.index(level) if level in levels else 0 for level in declared_levels[name]]
            )
            codes = _encode_category(people, name, declared_levels[name])
            # The strata are all combinations of levels, with the last variable varying fastest.
            stratum_index = stratum_index * len(levels) + level_index_by_code[codes]
        return stratum_index

    def terms(self, people: pd.DataFrame) -> pd.DataFrame:
        """Build the design matrix, with each factor centred and scaled as published.

        Parameters
        ----------
        people : DataFrame
            Complete `inputs`.

        Returns
        -------
        DataFrame
            One column per term of any stratum or outcome. The column ``"1"`` is an intercept.
        """
        # A term is a product of factors, such as "age * sbp".
        factors_by_term = {
            term: term.split(" * ") for outcome in self.outcomes for term in outcome.coefficients
        }
        values = {"1": np.ones(len(people))}
        for name in {factor for factors in factors_by_term.values() for factor in factors} - {"1"}:
            # `self.factors` has the functions that transform inputs. Other inputs are used as is.
            factor = self.factors[name](people) if name in self.factors else people[name]
            values[name] = np.asarray(factor, float)
        columns = {
            term: prod(values[name] for name in names) for term, names in factors_by_term.items()
        }
        return pd.DataFrame(columns, index=people.index, copy=False)

    def coefficients(self, stratum: str, outcome: Endpoint) -> pd.Series:
        """Return the published coefficients of one stratum and outcome.

        Parameters
        ----------
        stratum : str
            One of `strata`.
        outcome : Endpoint
            One of `outcomes`.

        Returns
        -------
        Series
            The non-zero coefficients, indexed by term.
        """
        index = self.strata.index(stratum)
        return pd.Series(
            {
                term: beta_by_stratum[index]
                for term, beta_by_stratum in outcome.coefficients.items()
                if beta_by_stratum[index]
            }
        )

    def format_column_name(self, outcome: Endpoint, years: int) -> str:
        """Return a risk column's name: `risk_10y`, or `risk_ascvd_10y` with several outcomes."""
        return f"risk_{outcome.name}_{years}y" if len(self.outcomes) > 1 else f"risk_{years}y"

    def risks(self, people: pd.DataFrame) -> pd.DataFrame:
        """Compute the risks of every outcome and horizon, regardless of eligibility.

        Parameters
        ----------
        people : DataFrame
            Complete `inputs`.

        Returns
        -------
        DataFrame
            Probabilities in columns such as ``risk_10y``, with the index of `people`.
        """
        terms = self.terms(people)
        stratum = self.stratum(people)
        risks = {}
        for outcome in self.outcomes:
            linear_predictor = np.zeros(len(people))
            for term, beta_by_stratum in outcome.coefficients.items():
                linear_predictor += np.take(beta_by_stratum, stratum) * terms[term].to_numpy()
            for years in outcome.years:
                risks[self.format_column_name(outcome, years)] = outcome.link.predict_risk(
                    linear_predictor, stratum, years, people
                )
        return pd.DataFrame(risks, index=people.index)

    def exclusions(self, people: pd.DataFrame) -> dict[str, BoolArray]:
        """Identify the people outside the target population.

        Parameters
        ----------
        people : DataFrame
            Complete `inputs`.

        Returns
        -------
        dict of str to ndarray of bool
            For each exclusion reason, the mask of excluded rows.
        """
        min_age, max_age = self.ages  # in completed years, so 74.9 is within a maximum of 74
        age = people["age"].to_numpy()
        masks = {f"age is outside {min_age} to {max_age}": (age < min_age) | (age >= max_age + 1)}
        for name in self.excludes:  # binary inputs, such as diabetes
            masks[f"not meant for people with {name}"] = people[name].to_numpy() == 1
        return masks

    def eligible(self, people: pd.DataFrame) -> BoolArray:
        """Identify the people who meet no exclusion criterion.

        Parameters
        ----------
        people : DataFrame
            Complete `inputs`.

        Returns
        -------
        ndarray of bool, shape (people,)
        """
        return ~np.any(list(self.exclusions(people).values()), axis=0)

    def find_warnings(self, people: pd.DataFrame) -> dict[str, BoolArray]:
        """Return row masks, by warning text, of the inputs that the equation was not designed for.

        These are values outside the recommended `ranges`, and levels of a stratifying variable
        (`by`) that have no coefficients of their own.
        """
        masks = {
            f"{name} is outside {low:g} to {high:g}": ~people[name].between(low, high).to_numpy()
            for name, (low, high) in self.ranges.items()
        }
        for name, levels in self.by.items():
            reason = f"{name} is not {' or '.join(levels)}, so it is taken as {levels[0]}"
            masks[reason] = ~people[name].isin(levels).to_numpy()
        return masks
