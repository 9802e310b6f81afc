"""Run a study of a simulated cohort, and tabulate its headline numbers beside their true values."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from known_truth.cohorts import DRUG_HAZARD_RATIO, HORIZON_YEARS, SITE_COUNT, STAGES, Population
from known_truth.true_performance import compute_true_performance
from scipy.special import logit

import chariot
from chariot.analyses import schemas
from chariot.study.base import merge_config

TRUTH_ROW_COUNT = 100_000
RISK_THRESHOLD = 0.2
EARLY_HORIZON_YEARS = 1
HORIZON_DAYS = 1826
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]
SPLIT_OPTIONS = {
    "random": {},
    "temporal": {"by": "year", "cut": 2005},
    "cross_validation": {},
    "bootstrap": {},
    "clusters": {"by": "site"},
}
CONCORDANCE_KEYS = {"cox": "harrell_c", "competing": "wolbers_c", "logistic": "auc"}
TYPICAL_PATIENT = {"age": 60, "marker": 0, "stage": "II", "carrier": 0, "drug": 0}
# Each example patient differs from `TYPICAL_PATIENT` in these values.
EXAMPLE_PATIENTS = {
    "typical": {},
    "low marker": {"marker": -2},
    "high marker": {"marker": 2},
    "stage I": {"stage": "I"},
    "old, stage III": {"age": 72, "stage": "III"},
    "carrier": {"carrier": 1},
    "drug user": {"drug": 1},
    "drug user, high marker": {"drug": 1, "marker": 2},
}


@dataclass(frozen=True)
class Case:
    """A study to simulate `cohort_count` times. `sections` override chariot's default settings."""

    population: Population
    design: str
    row_count: int
    cohort_count: int = 1
    sections: dict = field(default_factory=dict)

    @property
    def is_binary(self):
        return self.population.outcome == "logistic"

    @property
    def horizons(self):
        """The validated horizons in years; [None] for a binary outcome."""
        if self.is_binary:
            return [None]
        return [EARLY_HORIZON_YEARS] * self.population.has_early_events + [HORIZON_YEARS]


def develop_model(case, rng):
    """Draw one cohort of `case`, and return the results of `chariot.develop`."""
    patients, changes = case.population.draw_cohort(case.row_count, rng)
    sections = {
        "model": {"family": "logistic"} if case.is_binary else {},
        "split": {"design": case.design, **SPLIT_OPTIONS[case.design]},
        "validation": {"threshold": RISK_THRESHOLD},
    }
    if not case.is_binary:
        sections["validation"]["years"] = case.horizons
    if changes is not None:
        sections["model"]["effects"] = {"drug": {"ratio": DRUG_HAZARD_RATIO, "scale": "hazard"}}
    sections = merge_config(sections, case.sections)
    return chariot.develop(patients, case.population.formula, changes, **sections)


def load_validation_tables(results):
    """Return the tables of headline numbers. `results.tables` would also run every diagnostic."""
    tables = (schemas.PERFORMANCE, schemas.DECISION_CURVE, schemas.POOLED_CLUSTERS)
    return {table.name: results._get_validation_table(table) for table in tables}


def tabulate_headline_numbers(case, model, tables, rng):
    """Return each headline number's `estimate`, 95% limits and `truth`, indexed by name.

    `tables` are the result tables of the study that developed `model`.
    """
    performance = read_performance(case, tables)
    truth = compute_model_performance(case, model, rng)
    return pd.concat([performance.assign(truth=truth), tabulate_example_risks(case, model)])


def read_performance(case, tables):
    """Return the estimates and limits at `HORIZON_YEARS`, from exact or released `tables`.

    A measure that the tables lack is NaN.
    """

    def select_row(table_name, column, value):
        """Return the estimate and limits in the row whose `column` has `value`."""
        rows = tables.get(table_name, pd.DataFrame(columns=["years", column]))
        rows = rows if case.is_binary else rows[rows.years == HORIZON_YEARS]
        if "key" in rows:  # a release has labels in `measure`
            rows = rows.assign(measure=rows.key)
        rows = rows.rename(columns={"net_benefit": "estimate"}).set_index(column)
        return rows.reindex(index=[value], columns=INTERVAL_COLUMNS).iloc[0]

    concordance_key = CONCORDANCE_KEYS[case.population.outcome]
    rows = {
        "concordance": select_row("performance", "measure", concordance_key),
        "slope": select_row("performance", "measure", "slope"),
        "observed_over_expected": select_row("performance", "measure", "observed_over_expected"),
        "net_benefit": select_row("decision_curve", "threshold", RISK_THRESHOLD),
    }
    if case.design == "clusters":
        rows["pooled_ratio"] = select_row("pooled_clusters", "measure", "observed_over_expected")
    return pd.DataFrame(rows, dtype=float).T


def compute_model_performance(case, model, rng):
    """Return the true performance of `model` in new patients, who never change treatment.

    `pooled_ratio` is the geometric mean of the sites' observed/expected ratios.
    """
    population = case.population
    patients = population.draw_predictors(TRUTH_ROW_COUNT, rng)
    # `chariot.predict` would reject the most extreme patients of so large a sample.
    risk = model.equations["all"].predict_risk(patients, None if case.is_binary else HORIZON_DAYS)
    outcomes = population.draw_uncensored_outcomes(patients, rng)
    truth = compute_true_performance(risk, *outcomes, case.is_binary, RISK_THRESHOLD)
    site_ratios = np.bincount(patients.site, population.compute_risk(patients)) / np.bincount(
        patients.site, risk
    )
    return pd.Series(truth | {"pooled_ratio": np.exp(np.log(site_ratios).mean())})


def build_example_patients(population):
    """Return `EXAMPLE_PATIENTS` as a table, with any noise predictors at their mean."""
    patients = pd.DataFrame([TYPICAL_PATIENT | values for values in EXAMPLE_PATIENTS.values()])
    return patients.assign(
        stage=pd.Categorical(patients.stage, STAGES), **dict.fromkeys(population.noise_columns, 0)
    )


def tabulate_example_risks(case, model):
    """Return the logits of the example patients' predicted and true risks, at each horizon.

    The true risk is the mean over the sites, since the model has no term for the site.
    """
    population = case.population
    patients = build_example_patients(population)
    frames = []
    for years in case.horizons:
        predicted = chariot.predict(model, patients, years=years, interval=True)
        site_risks = [
            population.compute_risk(patients.assign(site=site), years) for site in range(SITE_COUNT)
        ]
        frame = predicted[["risk", "risk_lower", "risk_upper"]].set_axis(INTERVAL_COLUMNS, axis=1)
        frame = logit(frame.assign(truth=np.mean(site_risks, axis=0)))
        suffix = f" at year {years}" if years else ""
        frames.append(frame.set_axis([f"risk of {name}{suffix}" for name in EXAMPLE_PATIENTS]))
    return pd.concat(frames)
