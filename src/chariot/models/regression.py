"""The base class of regression families: model terms, and coefficients for each imputation."""

import hashlib
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from chariot.models.equation import Equation
from chariot.stats.arrays import BoolArray, FloatArray, IntArray
from chariot.stats.formula.cells import (
    ContingencyCell,
    count_column_events,
    count_row_events,
    limit_by_smaller_cells,
    select_cell_rows,
)
from chariot.stats.formula.model_spec import ModelSpec
from chariot.stats.pooling import PooledEstimate, apply_rubins_rules
from chariot.study.base import FrozenModel, create_omittable_field


class RegressionParameters(FrozenModel):
    """One imputation's fit. Risk depends on x·`coefficients` − `centre`."""

    coefficients: tuple[float, ...]
    covariance: tuple[float, ...]  # the lower triangle, row by row
    centre: float

    @property
    def covariance_matrix(self) -> FloatArray:
        """The symmetric covariance matrix of the coefficients, from its stored lower triangle."""
        matrix = np.zeros((len(self.coefficients),) * 2)
        matrix[np.tril_indices_from(matrix)] = self.covariance
        return matrix + np.tril(matrix, -1).T


class EventCounts(FrozenModel):
    """Exact development counts, used for disclosure control. Released models omit them."""

    event_count: int
    # Set for a binary outcome, whose `cells` count the rarer of events and non-events.
    non_event_count: int | None = create_omittable_field(None)
    cells: tuple[ContingencyCell, ...] = ()
    running_event_counts: tuple[int, ...] = ()  # cumulative, at each of `CoxModel.days`
    at_risk_counts: tuple[int, ...] = ()  # at each of `CoxModel.days`


class RegressionEquation(Equation):
    """A regression model of one patient group, with one fit per imputation."""

    terms: ModelSpec
    fits: tuple[RegressionParameters, ...]
    unsound: tuple[str, ...] = create_omittable_field(())  # aliased or infinite coefficients
    # The strength and the method of any shrinkage, as `stats.shrinkage.Penalty` defines them.
    penalty: float = create_omittable_field(0)
    penalty_method: Literal["ridge", "lasso", "uniform"] = create_omittable_field("ridge")
    # Patients in `withheld` cells get no risk; those in `without_interval` cells get no interval.
    withheld: tuple[ContingencyCell, ...] = create_omittable_field(())
    without_interval: tuple[ContingencyCell, ...] = create_omittable_field(())
    support: EventCounts | None = create_omittable_field(None)
    exact_digest: str | None = create_omittable_field(None)  # hash of the fits before release

    @model_validator(mode="after")
    def _validate_coefficient_count(self) -> Self:
        """Check that there is a fit, and that each has a coefficient for every design column."""
        column_count = len(self.terms.columns)
        lower_triangle_size = column_count * (column_count + 1) // 2
        sizes = {(len(fit.coefficients), len(fit.covariance)) for fit in self.fits}
        if sizes != {(column_count, lower_triangle_size)}:
            raise ValueError("fits must match the size of terms")
        return self

    @property
    def variables(self) -> list[str]:
        return self.terms.variables

    @property
    def regressions(self) -> tuple[RegressionEquation, ...]:
        """The regression models that the equation consists of: only this one."""
        return (self,)

    @property
    def is_penalised(self) -> bool:
        """Whether shrinkage biases the coefficients, so that they have no confidence intervals."""
        return self.penalty > 0 or self.penalty_method != "ridge"

    def select_imputation(self, index: int) -> Self:
        """Return a copy that has only the fit to imputation `index`."""
        return self.replace_fields(fits=(self.fits[index],))

    @cached_property
    def coefficients(self) -> FloatArray:
        """The log hazard or odds ratios, averaged over imputations."""
        return np.mean([fit.coefficients for fit in self.fits], axis=0)

    @cached_property
    def covariance(self) -> FloatArray:
        """The within-imputation covariance matrix of the coefficients, averaged over fits."""
        return np.mean([fit.covariance_matrix for fit in self.fits], axis=0)

    def pool_contrasts(self, differences: FloatArray) -> PooledEstimate:
        """Pool contrasts of the coefficients by Rubin's rules; each row of `differences` is one.

        A penalised model's standard errors are NaN.
        """
        standard_errors = [
            np.sqrt(np.sum(differences @ fit.covariance_matrix * differences, axis=1).clip(0))
            for fit in self.fits
        ]
        return apply_rubins_rules(
            [differences @ fit.coefficients for fit in self.fits],
            np.where(self.is_penalised, np.nan, standard_errors),
        )

    def pool_estimable_contrasts(self, differences: FloatArray) -> FloatArray:
        """Return pooled estimates, standard errors, lower and upper limits: shape (4, contrasts).

        Each row of `differences` is one contrast. Contrasts that involve an aliased or infinite
        coefficient (one named in `unsound`) are NaN.
        """
        pooled = self.pool_contrasts(differences)
        is_non_estimable = differences[:, np.isin(self.terms.column_names, self.unsound)].any(
            axis=1
        )
        return np.where(
            is_non_estimable, np.nan, [pooled.estimate, pooled.standard_error, *pooled.interval]
        )

    def compute_linear_predictor(self, people: pd.DataFrame) -> FloatArray:
        """Return the uncentred linear predictor, from coefficients averaged over imputations.

        It is NaN for rows that need a coefficient withheld by statistical disclosure control.
        """
        values = self.terms.compute_linear_predictor(people, self.coefficients)
        values[self.select_withheld(people)] = np.nan
        return values

    def select_withheld(self, people: pd.DataFrame) -> BoolArray:
        """Return the mask of rows whose risk needs a coefficient withheld by disclosure control.

        `withheld` lists the affected cells, each of which is a combination of predictor levels.
        """
        return select_cell_rows(self.withheld, self.terms, people)

    def count_column_events(self) -> IntArray:
        """Return, per coefficient, the fewest development events in any cell that it depends on.

        A cell is a combination of predictor levels. `support` has the event counts, by cell and in
        total. It is None in a model that disclosure control has prepared for sharing.
        """
        assert self.support
        return count_column_events(self.terms, self.support.cells, self.support.event_count)

    def count_variance_events(self) -> IntArray:
        """Return, per coefficient, the smallest event count that its variance could disclose.

        A cell is a combination of predictor levels, and `support` has each cell's event count. The
        variance of a log hazard ratio is roughly 1 / events, so it can disclose two counts:

        - the events in the coefficient's own cell;
        - the events in all smaller cells combined, by subtracting the other cells from the total.
        """
        assert self.support
        cells = limit_by_smaller_cells(self.support.cells)
        return count_column_events(self.terms, cells, self.support.event_count)

    def count_row_events(self, people: pd.DataFrame) -> IntArray:
        """Return, per person, the fewest development events in any cell that they belong to.

        A cell is a combination of predictor levels. `support` has the event counts, by cell and in
        total. It is None in a model that disclosure control has prepared for sharing.
        """
        assert self.support
        return count_row_events(self.terms, self.support.cells, self.support.event_count, people)

    def compute_digest(self) -> str:
        """Return the SHA-256 of the fitted coefficients, which identifies this fit.

        If disclosure control has altered the coefficients, return `exact_digest`, the stored hash
        of the original coefficients.
        """
        coefficients = np.array([(*fit.coefficients, fit.centre) for fit in self.fits])
        return self.exact_digest or hashlib.sha256(coefficients.tobytes()).hexdigest()
