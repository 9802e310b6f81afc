"""Wider confidence intervals for cross-validation, whose folds are not independent.

Each patient both tests one fold's model and helps to fit the others. The part of a prediction that
is fitted noise therefore counts twice in the variance of a performance measure. Ordinary standard
errors count it once. If a proportion R of the model's apparent skill is noise, they are multiplied
by sqrt(1 + R).
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from chariot.analyses import schemas
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.registry import ALL_FOLLOW_UP_SUFFIX, METRICS
from chariot.study.step_configs import MetricConfig
from chariot.tables import ResultTables
from chariot.validation.predictions import compute_point_estimates

CHANCE_CONCORDANCE = 0.5
# These depend on the mean risk, but not on how the model ranks patients.
MEAN_MEASURES = ("mean_risk", "observed", "observed_over_expected", "intercept", "null_brier")
CALIBRATION_ERROR_MEASURES = ("ici", "e50", "e90")


def estimate_overfitting_rate(
    apparent_samples: Sequence[EvaluationData],
    out_of_fold_samples: Sequence[EvaluationData],
    study: MetricConfig,
) -> float:
    """Return the proportion of the apparent C statistic, above 0.5, that cross-validation removes.

    This is the relative overfitting rate of Efron and Tibshirani (1997), between 0 and 1.
    """
    apparent_c, out_of_fold_c = (
        np.mean([compute_point_estimates(s, ["harrell_c_all_follow_up"], study) for s in samples])
        for samples in (apparent_samples, out_of_fold_samples)
    )
    if not apparent_c > CHANCE_CONCORDANCE:  # the model has no skill, or C is not estimable
        return 1
    return float(np.clip((apparent_c - out_of_fold_c) / (apparent_c - CHANCE_CONCORDANCE), 0, 1))


def widen_intervals(results: ResultTables, overfitting_rate: float) -> ResultTables:
    """Widen the intervals of the overall measures and of net benefit by sqrt(1 + the rate)."""
    factor = np.sqrt(1 + overfitting_rate)
    widened = dict(results)
    for table in (schemas.PERFORMANCE, schemas.FURTHER_PERFORMANCE):
        widened[table] = results[table].apply(_widen_measure, axis="columns", factor=factor)
    for table in (schemas.DECISION_CURVE, schemas.INCIDENCE_NET_BENEFIT):
        if len(rows := results.get(table, pd.DataFrame())):
            estimates = rows["net_benefit"]
            widened[table] = rows.assign(
                lower=estimates + factor * (rows["lower"] - estimates),
                upper=estimates + factor * (rows["upper"] - estimates),
            )
    return widened


def _widen_measure(row: pd.Series, factor: float) -> pd.Series:
    """Multiply one measure's standard error, and its interval's width, by `factor`.

    The interval is widened on the scale on which it was computed, such as the logit of C.
    """
    measure = row["measure"].removesuffix(ALL_FOLLOW_UP_SUFFIX)
    if measure in MEAN_MEASURES or not row["standard_error"] > 0:
        return row
    scale = METRICS[row["measure"]].scale
    with np.errstate(divide="ignore"):  # a lower limit of 0 has a logarithm of −∞
        estimate, *limits = scale.transform(row[["estimate", "lower", "upper"]].to_numpy(float))
    lower, upper = scale.inverse(estimate + factor * (np.array(limits) - estimate))
    if measure in CALIBRATION_ERROR_MEASURES:
        lower = max(lower, 0)
    changes = {"standard_error": factor * row["standard_error"], "lower": lower, "upper": upper}
    return pd.Series(row.to_dict() | changes)
