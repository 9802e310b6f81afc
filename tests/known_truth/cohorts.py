"""A seeded generator of small, awkward cohorts with known risks. It uses none of chariot's code.

Hazards are constant on a transformed time scale, so every patient's true risk has a closed form.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

HORIZON_YEARS = 5
DAYS_PER_YEAR = 365.25
STAGES = ["I", "II", "III"]
SITE_COUNT = 12
BASELINE_HAZARD = 0.04  # per year
DRUG_HAZARD_RATIO = 0.4
EARLY_EVENT_SHAPE = 0.3  # of a Weibull hazard; 62% of the 5-year hazard is in the first year


@dataclass(frozen=True)
class Population:
    """The distribution of patients and outcomes. Each option adds one difficulty."""

    outcome: Literal["cox", "competing", "logistic"]
    # Stage I has almost no events, and the 3% of patients with `carrier` have a very high risk.
    has_rare_levels: bool = False
    has_missing_values: bool = False  # in `marker` and `stage`, more often in older patients
    has_unrecorded_predictor: bool = False  # site 0 never records `marker`
    has_u_shape: bool = False  # risk is lowest at the mean of `marker`
    has_interaction: bool = False  # `marker` has the opposite effect in users of `drug`
    has_site_effects: bool = False
    has_treatment_changes: bool = False  # patients start or stop `drug` at random
    has_early_events: bool = False
    noise_count: int = 0  # of further predictors with no effect; they too may be missing
    has_signal: bool = True  # if False, no predictor affects the outcome

    @property
    def noise_columns(self):
        return [f"noise{index}" for index in range(self.noise_count)]

    @property
    def formula(self):
        """The correctly specified model, apart from any site effects."""
        terms = ["age", "rcs(marker, 5)" if self.has_u_shape else "marker", "stage"]
        terms += ["carrier"] * self.has_rare_levels + ["drug"] * self.has_treatment_changes
        terms += ["drug * marker"] * self.has_interaction
        return " + ".join([*terms, *self.noise_columns])

    def draw_predictors(self, row_count, rng):
        """Draw patients with no missing values. `sex` and `year` have no effect on risk."""
        age_score = rng.normal(size=row_count)
        stage_codes = rng.choice(len(STAGES), row_count, p=[0.2, 0.45, 0.35])
        return pd.DataFrame(
            {
                "patid": np.arange(row_count),
                "age": 60 + 8 * age_score,
                "marker": 0.3 * age_score + rng.normal(scale=0.95, size=row_count),
                "stage": pd.Categorical.from_codes(stage_codes, STAGES),
                "carrier": rng.binomial(1, 0.03, row_count),
                "drug": rng.binomial(1, 0.5, row_count),
                "sex": rng.choice(["female", "male"], row_count),
                "site": rng.integers(SITE_COUNT, size=row_count),
                "year": rng.integers(2000, 2010, size=row_count),
                **{name: rng.normal(size=row_count) for name in self.noise_columns},
            }
        )

    def compute_hazards(self, patients):
        """Return the hazards of the outcome and of the competing event, if `drug` never changes."""
        stage_ratios = np.array([0.15 if self.has_rare_levels else 0.6, 1, 2])
        log_ratio = (
            0.04 * (patients.age - 60)
            + (0.4 * (patients.marker**2 - 1) if self.has_u_shape else 0.5 * patients.marker)
            + np.log(stage_ratios)[patients.stage.cat.codes]
        )
        if self.has_rare_levels:
            log_ratio += np.log(6) * patients.carrier
        if self.has_interaction:
            log_ratio -= patients.marker * patients.drug
        if self.has_treatment_changes:
            log_ratio += np.log(DRUG_HAZARD_RATIO) * (patients.drug - 0.5)
        log_ratio *= self.has_signal
        if self.has_site_effects:  # evenly spaced normal quantiles, with an SD of about 0.6
            log_ratio += 0.6 * ndtri((patients.site + 0.5) / SITE_COUNT)
        competing_hazard = 0.1 * np.exp(0.08 * (patients.age - 60)) * (self.outcome == "competing")
        return BASELINE_HAZARD * np.exp(log_ratio.to_numpy()), competing_hazard.to_numpy()

    def compute_risk(self, patients, years=HORIZON_YEARS):
        """Return each patient's true probability of the outcome by `years`."""
        hazard, competing_hazard = self.compute_hazards(patients)
        if self.outcome == "logistic":
            return expit(np.log(HORIZON_YEARS * hazard))
        total_hazard = hazard + competing_hazard
        return hazard / total_hazard * -np.expm1(-total_hazard * self._to_hazard_scale(years))

    def draw_uncensored_outcomes(self, patients, rng, change_years=np.inf):
        """Return each patient's years to the first event, and its code: 1, or 2 if competing.

        `drug` starts or stops at `change_years`. A binary outcome has code 0 or 1, at time 1.
        """
        if self.outcome == "logistic":
            return np.ones(len(patients)), rng.binomial(1, self.compute_risk(patients))
        hazard, competing_hazard = self.compute_hazards(patients)
        outcome_time = rng.exponential(1 / hazard)
        time_after_change = (outcome_time - self._to_hazard_scale(change_years)).clip(min=0)
        change_ratio = np.where(patients.drug, 1 / DRUG_HAZARD_RATIO, DRUG_HAZARD_RATIO)
        outcome_time += time_after_change * (1 / change_ratio - 1)
        with np.errstate(divide="ignore"):  # a hazard of 0 gives an infinite time
            competing_time = rng.exponential(size=len(patients)) / competing_hazard
        years = self._from_hazard_scale(np.minimum(outcome_time, competing_time))
        return years, np.where(outcome_time < competing_time, 1, 2)

    def draw_cohort(self, row_count, rng):
        """Return the patients as a study records them, and any table of treatment changes."""
        patients = self.draw_predictors(row_count, rng)
        change_days = np.full(row_count, np.inf)
        if self.has_treatment_changes:  # users stop sooner than non-users start
            change_days = np.ceil(DAYS_PER_YEAR * rng.exponential(np.where(patients.drug, 3, 8)))
        years, status = self.draw_uncensored_outcomes(patients, rng, change_days / DAYS_PER_YEAR)
        patients = self._mask_values(patients, rng)
        if self.outcome == "logistic":
            return patients.assign(event=status), None
        censoring_years = rng.uniform(3, 12, row_count)
        patients = patients.assign(
            time=np.ceil(DAYS_PER_YEAR * np.minimum(years, censoring_years)),
            event=np.where(years < censoring_years, status, 0),
        )
        changes = patients[["patid"]].assign(
            day=change_days, exposure="drug", status=np.where(patients.drug, "off", "on")
        )
        return patients, changes[
            changes.day < patients.time
        ] if self.has_treatment_changes else None

    def _mask_values(self, patients, rng):
        """Remove values at random, given age and site: about 30% of a column, or 50% of noise."""
        patients = patients.copy()
        if self.has_missing_values:
            by_age = np.where(patients.age > 60, 0.4, 0.2)
            probabilities = {"marker": by_age, "stage": by_age}
            for name, probability in (
                probabilities | dict.fromkeys(self.noise_columns, 0.5)
            ).items():
                patients[name] = patients[name].mask(rng.random(len(patients)) < probability)
        if self.has_unrecorded_predictor:
            patients["marker"] = patients.marker.mask(patients.site == 0)
        return patients

    def _to_hazard_scale(self, years):
        """Transform `years` to the time scale on which hazards are constant."""
        shape = EARLY_EVENT_SHAPE if self.has_early_events else 1
        return HORIZON_YEARS * (years / HORIZON_YEARS) ** shape

    def _from_hazard_scale(self, time):
        """Invert `_to_hazard_scale`."""
        shape = EARLY_EVENT_SHAPE if self.has_early_events else 1
        return HORIZON_YEARS * (time / HORIZON_YEARS) ** (1 / shape)
