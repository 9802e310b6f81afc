"""Performance measures in a very large uncensored sample, computed without chariot's metrics."""

import numpy as np
from known_truth.cohorts import HORIZON_YEARS
from scipy.optimize import brentq, root
from scipy.special import expit, logit

MAX_RISK = 1 - 1e-12  # keeps the logit and the complementary log-log finite
PAIR_OFFSETS = range(1, 11)  # C compares each patient with the next 10, who are a random sample


def compute_true_performance(risk, years, status, is_binary, threshold):
    """Return the C statistic, slope, observed/expected and net benefit of the predicted `risk`.

    `years` and `status` are uncensored outcomes. A patient with a competing event never has the
    outcome, so the measures are then Wolbers's C and the Fine-Gray slope.
    """
    risk = risk.clip(max=MAX_RISK)
    is_case = (status == 1) & (years <= HORIZON_YEARS)
    case_years = np.where(is_case, years, np.inf)
    gains = np.where(is_case, 1, -threshold / (1 - threshold))
    return {
        "concordance": compute_concordance(risk, case_years),
        "slope": fit_logistic_slope(risk, is_case)
        if is_binary
        else fit_cox_slope(risk, case_years),
        "observed_over_expected": is_case.mean() / risk.mean(),
        "net_benefit": np.mean(gains * (risk >= threshold)),
    }


def compute_concordance(risk, case_years):
    """Return the proportion of pairs in which the earlier case has the higher risk."""
    scores = []
    for offset in PAIR_OFFSETS:
        is_earlier = case_years < np.roll(case_years, offset)
        scores.append(np.sign(risk - np.roll(risk, offset))[is_earlier])
    return (1 + np.concatenate(scores).mean()) / 2


def fit_cox_slope(risk, case_years):
    """Return the Cox coefficient of log(−log(1 − risk)), as the root of its score equation."""
    order = np.argsort(-case_years)  # each risk set is then a patient and all earlier rows
    predictor, is_case = np.log(-np.log1p(-risk[order])), np.isfinite(case_years[order])

    def compute_score(slope):
        weights = np.exp(slope * predictor)
        risk_set_means = np.cumsum(weights * predictor) / np.cumsum(weights)
        return np.sum((predictor - risk_set_means)[is_case])

    return brentq(compute_score, -2, 5, xtol=1e-4)


def fit_logistic_slope(risk, is_case):
    """Return the logistic coefficient of logit(risk), as the root of its score equations."""
    design = np.column_stack([np.ones(len(risk)), logit(risk)])
    return root(lambda beta: (is_case - expit(design @ beta)) @ design, [0, 1]).x[1]
