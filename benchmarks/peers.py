"""Time a third-party Cox fit, and print its seconds and coefficients as JSON.

python peers.py PEER FILE.npz EXTRA
"""

import json
import os
import sys
from functools import partial

import numpy as np
import pandas as pd
from measurement import time_call


def time_adelie(patients, _extra, **tolerances):
    """Time an unpenalised Cox fit by the package adelie; return the seconds and coefficients.

    The fit is timed with one thread and with all threads, and the faster result is returned.
    """
    import adelie

    x = np.asfortranarray(patients.filter(regex="^x"))
    time = patients["time"].to_numpy(float)
    event = patients["event"].to_numpy(float)

    def fit(threads):
        start_time = np.zeros(len(time))
        family = adelie.glm.cox(start_time, time, event)
        # `lmda_path` lists the penalties to fit: here, only 0.
        unpenalised = {"lmda_path": np.zeros(1), "intercept": False, "early_exit": False}
        state = adelie.grpnet(
            x, family, n_threads=threads, progress_bar=False, **unpenalised, **tolerances
        )
        return state.betas[-1].toarray().ravel().tolist()

    return min(time_call(partial(fit, threads), repeats=3) for threads in (1, os.cpu_count()))


def time_adelie_converged(patients, extra):
    """Time a Cox fit by the package adelie, with tight convergence tolerances.

    With its default tolerances, the coefficients are wrong by 0.2 standard errors.
    """
    return time_adelie(patients, extra, irls_tol=1e-12, tol=1e-12)


def time_survival(patients, extra):
    """Time `coxph` of the Rust package survival; return the seconds and the coefficients.

    `extra` selects an optional feature: "start" (delayed entry), "strata", "cluster" or "" (none).
    """
    import survival

    response = "Surv(start, time, event)" if extra == "start" else "Surv(time, event)"
    extra_terms = {"strata": ["strata(site)"], "cluster": ["cluster(family)"]}.get(extra, [])
    formula = f"{response} ~ {' + '.join([*patients.filter(regex='^x'), *extra_terms])}"
    seconds, fit = time_call(lambda: survival.coxph(formula, patients))
    return seconds, np.ravel(list(fit.coefficients)).tolist()


if __name__ == "__main__":
    peer, file, extra = sys.argv[1:]
    print(json.dumps(globals()[f"time_{peer}"](pd.DataFrame({**np.load(file)}), extra)))
