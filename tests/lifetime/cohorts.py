"""A competing-risks cohort with Gompertz hazards, its true risks, and in-memory model fitting."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.analyses.group import GroupData
from chariot.cohort.inputs.preparation import prepare_cohort_in_memory
from chariot.study.base import merge_config
from chariot.study.loading import load_study
from chariot.targets.lifetime.analysis import assemble_lifetime_model
from chariot.targets.lifetime.development import LifetimeEstimator

SETTINGS = {
    "predictors": [
        {"name": "age", "type": "number", "unit": "years"},
        {"name": "x", "type": "number", "range": [-6, 6]},
        {"name": "frail", "type": "flag"},
    ],
    "model": {"formula": "age + x + frail"},
    "interventions": {
        "factors": {"x": {"effect": {"ratio": 1.5, "scale": "odds"}}},
        "named": {"drug": {"label": "A drug", "changes": {"x": -1}}},
    },
}
# Increase in the log hazard per year of age, for the outcome and for competing events.
GOMPERTZ_SLOPES = np.array([[0.06], [0.1]])


def compute_hazard_rates(people, age):
    """Return the yearly outcome and competing hazards at `age`, with shape (2, people).

    Both rise exponentially with age. `x` is a continuous predictor, and `frail` a binary one.
    """
    rates_at_60 = [
        0.012 * np.exp(0.4 * people.x),
        0.008 * np.exp(0.1 * people.x + 0.7 * people.frail),
    ]
    return np.array(rates_at_60) * np.exp(GOMPERTZ_SLOPES * (np.asarray(age) - 60))


def simulate_gompertz_cohort(size, seed):
    """Simulate `time` in days and `event` (0 censored, 1 outcome, 2 competing event)."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "patid": range(size),
            "age": rng.uniform(35, 85, size),
            "x": rng.normal(size=size).clip(-3, 3),
        }
    )
    people["frail"] = 1 * (rng.random(size) < 0.3)
    # Inverse transform sampling of each cause's event time, given survival to the entry age.
    event_years = (
        np.log1p(
            GOMPERTZ_SLOPES
            * rng.exponential(size=(2, size))
            / compute_hazard_rates(people, people.age)
        )
        / GOMPERTZ_SLOPES
    )
    # Rows are years to censoring, the outcome and the competing event, so argmin is the event code.
    years = np.vstack([rng.uniform(4, 15, size), event_years])
    return people.assign(
        time=np.ceil(365.25 * years.min(axis=0)).astype(int), event=years.argmin(axis=0)
    )


def compute_true_lifetime(people, to_age, ratio=1.0, delay=0):
    """Return the true cumulative incidence and expected event-free years up to `to_age`.

    The outcome hazard is multiplied by `ratio` after `delay` years. Integration uses the midpoint
    rule with 2,000 steps.
    """
    risk = 0
    event_free_years = 0
    survival = 1
    step = (to_age - people.age.to_numpy()) / 2000
    for elapsed in (np.arange(2000)[:, None] + 0.5) * step:
        outcome, death = compute_hazard_rates(people, people.age + elapsed)
        outcome = outcome * np.where(elapsed > delay, ratio, 1)
        half_step_survival = np.exp(-(outcome + death) * step / 2)
        risk = risk + survival * half_step_survival * outcome * step
        event_free_years = event_free_years + survival * half_step_survival * step
        survival = survival * half_step_survival**2
    return risk, event_free_years


def prepare_groups(study, patients, changes=None):
    """Validate and impute the cohort, and split it into separately modelled groups, such as women.

    `changes` is the optional table of treatment changes during follow-up.
    """
    visits = None
    prepared = prepare_cohort_in_memory((patients, changes, visits), study)
    groups = [GroupData(study, name, cohort) for name, cohort in prepared.items()]
    return [
        replace(group, imputations=list(group.impute(range(study.imputation.imputation_count))))
        for group in groups
    ]


def fit_groups(groups):
    """Fit cause-specific Cox models to each group, and combine them in one lifetime risk model.

    Each of `groups` has the imputed data of separately modelled patients, such as women.
    """
    fits = [
        LifetimeEstimator().fit(group.read_imputed("development"), group.study, group.name).equation
        for group in groups
    ]
    return assemble_lifetime_model(groups[0].study, groups, fits)


def fit_lifetime_model(patients, **settings):
    """Fit a lifetime model to all `patients`; `settings` are merged into `SETTINGS`."""
    base_config = {
        "data": {"patients": "patients"},  # a required file name, which is never read
        "split": {"design": "bootstrap"},  # so that no patients are held out for validation
    }
    return fit_groups(
        prepare_groups(load_study(merge_config(SETTINGS | base_config, settings)), patients)
    )
