"""Schema of the simulation result table."""

from chariot.metrics.registry import METRIC_LABELS
from chariot.tables import TableSchema

MEAN_RISK_LABELS = {
    "fitted_risk": "Mean risk",
    "highest_fitted_risk": "Mean risk in the highest fifth",
}
SIMULATION = TableSchema(
    "simulation",
    labels=(
        *("scenario", "measure", "method", "repeats", "truth", "limit", "mean", "relative_bias"),
        *("monte_carlo_error", "covers_truth", "covers_limit", "flags_miscalibration"),
    ),
    measures=METRIC_LABELS | MEAN_RISK_LABELS,
)
