"""Fit lifelines models. As a script, it runs under pandas 2 and prints their results as JSON.

Usage: python reference.py TRAINING_CSV VALIDATION_CSV
"""

import json
import sys

import lifelines
import numpy as np
import pandas as pd

HORIZON_DAYS = 1826
FORMULA = "age + x + stage"
PRECISE = {"precision": 1e-12, "r_precision": 1e-14}


def fit_cause(patients, cause, fitter=None, **options):
    """Fit a model of the hazard of the event code `cause`. The default is a Cox model."""
    table = patients.assign(event=patients.event == cause)
    if fitter:
        return fitter.fit(table, "time", "event", **options)
    return lifelines.CoxPHFitter().fit(table, "time", "event", fit_options=PRECISE, **options)


def fit_models(patients):
    """Return models of the outcome, by name, that cover lifelines' ways of specifying inputs.

    The argument 1 is the outcome's event code. A model with no formula uses every column.
    """
    columns = patients[["x", "age", "time", "event"]]
    indicators = pd.get_dummies(patients.stage, prefix="stage", drop_first=True)
    return {
        "formula": fit_cause(patients, 1, formula=FORMULA),
        "strata": fit_cause(
            patients, 1, formula="age + I(age**2 / 100) + x", strata=["stage", "frail"]
        ),
        "indicators": fit_cause(indicators.join(columns), 1),
        "weibull": fit_cause(
            patients,
            1,
            lifelines.WeibullAFTFitter(),
            formula="np.log(age) + C(stage)",
            ancillary="x",
        ),
        "log-normal": fit_cause(columns, 1, lifelines.LogNormalAFTFitter()),
    }


def predict_risk(fitter, patients):
    """Return each patient's net risk by `HORIZON_DAYS`."""
    # One of the models was fitted to indicator columns for `stage`, instead of to a formula.
    table = patients.join(pd.get_dummies(patients.stage, prefix="stage"))
    return 1 - fitter.predict_survival_function(table, times=[HORIZON_DAYS]).iloc[0].sort_index()


def predict_cumulative_incidence(outcome_fitter, competing_fitter, patients):
    """Combine two cause-specific Cox models by the Aalen-Johansen sum, up to `HORIZON_DAYS`."""
    outcome_hazard, competing_hazard = (
        fitter.predict_cumulative_hazard(patients).loc[:HORIZON_DAYS]
        for fitter in (outcome_fitter, competing_fitter)
    )
    prior_survival = np.exp(-outcome_hazard - competing_hazard).shift(fill_value=1)
    return (prior_survival * (outcome_hazard - outcome_hazard.shift(fill_value=0))).sum()


def compute_reference(training, validation):
    """Return lifelines' coefficients, standard errors, predicted risks and C statistics.

    Event code 1 is the outcome, and 2 is the competing event.
    """
    fitters = fit_models(training)
    cause_fitters = [fitters["formula"], fit_cause(training, 2, formula=FORMULA)]
    risks = {name: predict_risk(fitter, validation) for name, fitter in fitters.items()}
    # Given `times`, lifelines interpolates. Without it, survival is the usual step function.
    step_survival = fitters["formula"].predict_survival_function(validation).loc[:HORIZON_DAYS]
    return {
        "step_risk": (1 - step_survival.iloc[-1]).tolist(),
        "coefficients": [fitter.params_.tolist() for fitter in cause_fitters],
        "standard_errors": [fitter.standard_errors_.tolist() for fitter in cause_fitters],
        "log_likelihood": fitters["formula"].log_likelihood_,
        "incidence": predict_cumulative_incidence(*cause_fitters, validation).tolist(),
        "risks": {name: risk.tolist() for name, risk in risks.items()},
        "concordance": {
            name: lifelines.utils.concordance_index(validation.time, -risk, validation.event == 1)
            for name, risk in risks.items()
        },
    }


if __name__ == "__main__":
    print(json.dumps(compute_reference(*map(pd.read_csv, sys.argv[1:]))))
