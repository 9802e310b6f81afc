"""The score test of proportional hazards (Grambsch and Therneau 1994), as in R's `cox.zph`."""

from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from chariot.stats.cox.fit_result import CoxFit
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.kaplan_meier import estimate_discrete_hazard
from chariot.stats.linear_algebra import Cholesky
from chariot.stats.parallel import limit_blas_threads

GLOBAL_TEST_LABEL = "All terms"


@limit_blas_threads()
def run_proportional_hazards_test(likelihood: PartialLikelihood, fit: CoxFit) -> pd.DataFrame:
    """Test proportional hazards for each term and globally, by a score test for adding x·g(t).

    g(t) is 1 minus the Kaplan-Meier survival just before t. The score is the sum of the Schoenfeld
    residuals weighted by g.
    """
    follow_up = likelihood.risk_sets.follow_up
    spec = fit.terms
    state = likelihood.evaluate(fit.beta)
    assert follow_up.entry is None and follow_up.strata is None  # g(t) supports neither
    _, hazard = estimate_discrete_hazard(follow_up.time, follow_up.event)
    g = 1 - np.append(1, np.cumprod(1 - hazard)[:-1])
    # The score and information, with each event time weighted by 1, g and g².
    unweighted = state.compute_derivatives(g**0)
    g_weighted = state.compute_derivatives(g**1)
    g2_weighted = state.compute_derivatives(g**2)
    # Adjust the score and information of the added terms for the estimation of the coefficients.
    null_cholesky = Cholesky.from_matrix(unweighted.information, unweighted.uncentred_diagonal)
    score = g_weighted.gradient - g_weighted.information @ null_cholesky.solve(unweighted.gradient)
    information = g2_weighted.information - g_weighted.information @ null_cholesky.solve(
        g_weighted.information
    )

    indices_by_term = defaultdict(list)
    for index, column in enumerate(spec.columns):
        indices_by_term[":".join(spec.list_column_variables(column))].append(index)
    indices_by_term[GLOBAL_TEST_LABEL] = list(range(len(score)))
    rows = []
    for term, indices in indices_by_term.items():
        # An infinite diagonal makes `Cholesky` skip a column, here one that is aliased in the fit.
        diagonal = np.where(null_cholesky.is_estimable, g2_weighted.uncentred_diagonal, np.inf)[
            indices
        ]
        cholesky = Cholesky.from_matrix(information[np.ix_(indices, indices)], diagonal)
        if degrees_of_freedom := int(cholesky.is_estimable.sum()):
            statistic = score[indices] @ cholesky.solve(score[indices])
            # `chdtrc` is the upper tail probability of the chi-squared distribution.
            rows.append(
                (term, statistic, degrees_of_freedom, chdtrc(degrees_of_freedom, statistic))
            )
    return pd.DataFrame(rows, columns=["term", "chi_squared", "degrees_of_freedom", "p"])
