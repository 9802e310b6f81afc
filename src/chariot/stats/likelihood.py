"""The interfaces through which the solver, the weak prior and ridge tuning use a likelihood.

A likelihood is a function of the design columns' coefficients alone. Its baseline hazard or
intercept is profiled out: set to its maximum likelihood estimate, given those coefficients.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.model_spec import ModelSpec


@dataclass(frozen=True, repr=False)
class RegressionFit:
    """The coefficients that maximise a likelihood. Risk depends on x·`beta` − `centre`."""

    terms: ModelSpec
    beta: FloatArray  # 0 for an aliased column
    covariance: FloatArray
    log_likelihood: float
    iterations: int
    aliased: tuple[str, ...]  # constant or collinear columns
    infinite: tuple[str, ...]  # columns with no finite estimate
    centre: float


class LikelihoodDerivatives(NamedTuple):
    """The score vector and observed information matrix of a log-likelihood."""

    gradient: FloatArray
    information: FloatArray
    uncentred_diagonal: FloatArray  # the diagonal of X'VX; sets the scale of rounding error


class Likelihood[Fit: RegressionFit](Protocol):
    """The weighted likelihood of one dataset, with the penalty sum(`ridge` × β²) / 2."""

    design: DesignMatrix
    weights: FloatArray
    ridge: FloatArray

    @property
    def outcome_rows(self) -> tuple[IntArray, ...]:
        """The row indices of the events and, for a binary outcome, of the non-events.

        Rows of weight 0 are omitted. A finite estimate requires every array to be non-empty.
        """

    def with_weights(self, weights: FloatArray) -> Self:
        """Return the same likelihood with other frequency `weights`."""

    def evaluate(self, coefficients: FloatArray) -> EvaluatedLikelihood[Fit]:
        """Return the log-likelihood at `coefficients`, in an object that also gives derivatives."""


class EvaluatedLikelihood[Fit: RegressionFit](Protocol):
    """A penalised log-likelihood at one vector of `coefficients`."""

    coefficients: FloatArray
    linear_predictor: FloatArray
    log_likelihood: float

    @property
    def likelihood(self) -> Likelihood[Fit]:
        """The likelihood that was evaluated."""

    @property
    def gradient(self) -> FloatArray:
        """The gradient alone, which is much cheaper than `compute_derivatives`."""

    def compute_derivatives(self) -> LikelihoodDerivatives:
        """Return the gradient and the information matrix."""

    def build_fit(self, covariance: FloatArray, iterations: int) -> Fit:
        """Return the fit at these coefficients, with no column marked as aliased or infinite."""
