"""Fractional polynomial selection by Royston and Sauerbrei's closed test, as in R's mfp."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations_with_replacement

from scipy.special import chdtrc

Powers = tuple[float, ...]

CANDIDATE_POWERS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0)
LINEAR_POWERS: Powers = (1.0,)
SIGNIFICANCE_LEVEL = 0.05
MAX_CYCLES = 3


def select_powers(
    variables: Sequence[str], log_likelihood: Callable[[Mapping[str, Powers]], float]
) -> dict[str, Powers]:
    """Select each variable's powers in turn, cycling until convergence or `MAX_CYCLES`.

    Likelihood ratio tests compare the best second-degree fractional polynomial (FP2) with the
    linear term, and then with the best first-degree polynomial (FP1). No variable is dropped.
    `log_likelihood` fits the model with the given powers.
    """
    evaluate = cache(lambda *powers: log_likelihood(dict(zip(variables, powers, strict=True))))
    selected = dict.fromkeys(variables, LINEAR_POWERS)

    def find_best_powers(name: str, degree: int) -> tuple[float, Powers]:
        """Return the highest log-likelihood, and its powers, for variable `name` at this `degree`.

        The other variables keep their currently selected powers.
        """
        candidates = combinations_with_replacement(CANDIDATE_POWERS, degree)
        return max(
            (evaluate(*(selected | {name: powers}).values()), powers) for powers in candidates
        )

    for _ in range(MAX_CYCLES):
        previous = dict(selected)
        for name in variables:
            linear_loglik = evaluate(*(selected | {name: LINEAR_POWERS}).values())
            (fp1_loglik, fp1_powers) = find_best_powers(name, degree=1)
            (fp2_loglik, fp2_powers) = find_best_powers(name, degree=2)
            # `chdtrc(df, x)` is the chi-squared p-value. FP2 has 3 degrees of freedom more than the
            # linear term, and 2 more than FP1.
            if chdtrc(3, max(2 * (fp2_loglik - linear_loglik), 0)) >= SIGNIFICANCE_LEVEL:
                selected[name] = LINEAR_POWERS
            else:
                selected[name] = (
                    fp2_powers
                    if chdtrc(2, max(2 * (fp2_loglik - fp1_loglik), 0)) < SIGNIFICANCE_LEVEL
                    else fp1_powers
                )
        if selected == previous:
            break
    return selected
