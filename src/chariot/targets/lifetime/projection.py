"""Projected risk by age, and event-free years gained by interventions, in the study cohort."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.analyses.predictor_summaries import MIN_PATIENT_COUNT
from chariot.models.cause_specific_prediction import LifetimePrediction
from chariot.models.lifetime import age_to_days
from chariot.models.lifetime_model import LifetimeModel
from chariot.models.prediction_input import HEIGHT, build_cohort_input
from chariot.models.scenario_parsing import parse_scenario
from chariot.models.scenarios import Scenario, build_null_scenario
from chariot.stats.arrays import BoolArray
from chariot.study.cohort import AGE
from chariot.study.step_configs import DescriptionConfig
from chariot.tables import ResultTables
from chariot.targets.lifetime import tables
from chariot.targets.lifetime.settings import LifetimeConfig

AGE_WINDOW_YEARS, STEP_YEARS = 2.5, 5
MAX_PATIENTS_PER_AGE = 5000
DEFAULT_HEIGHT_CM = 170.0


def project_lifetime_outcomes(
    model: LifetimeModel, patients: pd.DataFrame, study: DescriptionConfig
) -> ResultTables:
    """Tabulate mean risk by age, and event-free years gained by each intervention scenario.

    Each starting age uses a sample of the patients within `AGE_WINDOW_YEARS` of it. `model` and
    `patients` must be for one patient group, such as women, with no missing values.
    """
    config = LifetimeConfig.from_study(study)
    (min_age, max_age) = model.age_range
    to_age = min(config.to_age, max_age)
    risk_rows: list[dict[str, float]] = []
    years_gained_rows: list[dict[str, object]] = []
    masks_by_age = {
        age: (patients[AGE] - age).abs() <= AGE_WINDOW_YEARS for age in config.from_ages
    }
    ages = [
        age
        for age, mask in masks_by_age.items()
        if min_age <= age < to_age and mask.sum() >= MIN_PATIENT_COUNT
    ]
    # If no configured starting age is usable, start from the median age.
    for age in ages or [float(np.clip(patients[AGE].median().round(), min_age, to_age - 1))]:
        sample = patients[(patients[AGE] - age).abs() <= AGE_WINDOW_YEARS]
        if sample.empty:
            continue
        sample = sample.sample(
            min(len(sample), MAX_PATIENTS_PER_AGE), random_state=study.split.seed % 2**32
        )
        # Without a calendar time, the model predicts at the latest date in the development data.
        sample = sample.drop(columns=[model.calendar.variable] if model.calendar else [])
        # Give every patient the starting age, and a default height if the data have no heights.
        sample = sample.assign(
            **{AGE: age, HEIGHT.name: sample.get(HEIGHT.name, DEFAULT_HEIGHT_CM)}
        )
        # `years` is unused, because `to_age` sets the horizon.
        prediction = LifetimePrediction(
            model, build_cohort_input(model, sample), scenarios=[], years=0, to_age=to_age
        )
        risk_rows += _iter_risk_rows(prediction, age, to_age)
        scenarios = _list_scenarios(model, config)
        eligibility_masks = [
            scenario.select_eligible(prediction.people.factors)
            & np.isfinite(prediction.predict_risk(scenario))
            for scenario in scenarios
        ]
        for scenario, is_eligible in zip(scenarios, eligibility_masks, strict=True):
            # If two eligible sets differ by only a few patients, subtracting their means would
            # reveal those patients' values. Disclosure control uses this count to prevent that.
            difference_count = count_smallest_difference(is_eligible, eligibility_masks)
            years_gained_rows += (
                row | {"difference_count": difference_count}
                for row in _iter_years_gained_rows(prediction, scenario, is_eligible, age, to_age)
            )
    return {
        tables.RISK_BY_AGE: pd.DataFrame(risk_rows),
        tables.YEARS_GAINED: pd.DataFrame(years_gained_rows),
    }


def count_smallest_difference(mask: BoolArray, other_masks: Sequence[BoolArray]) -> int:
    """Return the size of the smallest patient set whose mean could be derived by subtraction.

    Publishing the means of two nearly identical sets reveals the mean of the patients who are in
    only one. The result is the smallest nonzero symmetric difference between `mask` and:

    - the whole sample;
    - each set in `other_masks` that has at least as many patients as `mask`;
    - the complement of any of these.
    """
    references = [
        np.ones_like(mask),
        *(other for other in other_masks if other.sum() >= mask.sum()),
    ]
    complements = [~reference for reference in references]
    counts = [int(np.sum(mask != reference)) for reference in references + complements]
    return min(count for count in counts if count > 0)


def _list_scenarios(model: LifetimeModel, config: LifetimeConfig) -> list[Scenario]:
    """Return the configured scenarios or, by default, each intervention at its default amount.

    A scenario is an intervention written as `name` or `name=amount`.
    """
    # The scenario that changes nothing is built only to read the model's interventions.
    interventions = build_null_scenario(model).interventions.named
    default_scenarios = [
        f"{name}={intervention.amount.usual:g}" if intervention.amount else name
        for name, intervention in interventions.items()
    ]
    scenario_texts = default_scenarios if config.scenarios is None else config.scenarios
    return [parse_scenario(text, model) for text in scenario_texts]


def _iter_risk_rows(
    prediction: LifetimePrediction, age: float, to_age: float
) -> Iterator[dict[str, float]]:
    """Yield mean risks and event-free years from `age` to each later age, in `STEP_YEARS` steps.

    `risk` is cumulative incidence; `risk_if_nobody_died` is net risk, with no competing hazard.
    """
    # There is a single pair of cause-specific models, for the outcome and for competing death.
    (cause_models,) = prediction.model.equations.values()
    hazard_ratios = cause_models.compute_hazard_ratio(prediction.inputs)
    for end_age in (*np.arange(age + STEP_YEARS, to_age, STEP_YEARS), to_age):
        # The probabilities of the outcome and of competing death; None means no intervention.
        states = replace(prediction, to_age=end_age).predict_states(None)
        yield {
            "from_age": age,
            "to_age": end_age,
            "patients": len(hazard_ratios),
            "risk": states.risk.mean(),
            "other_death": states.competing_risk.mean(),
            "years_free": states.years_free.mean(),
            "risk_if_nobody_died": cause_models.hazards.predict_risk(
                start=age_to_days(age),
                stop=age_to_days(end_age),
                outcome_hazard_ratio=hazard_ratios,
                death_hazard_ratio=0,
            ).mean(),
        }


def _iter_years_gained_rows(
    prediction: LifetimePrediction,
    scenario: Scenario,
    is_eligible: BoolArray,
    age: float,
    to_age: float,
) -> Iterator[dict[str, object]]:
    """Yield the mean event-free years gained by starting `scenario` at each age from `age` on.

    Means are over eligible patients only, so that, for example, non-smokers do not dilute the
    effect of smoking cessation.
    """
    # None means no intervention.
    reference_states = prediction.predict_states(None)
    for start_age in np.arange(age, to_age, STEP_YEARS) if is_eligible.any() else ():
        states = prediction.predict_states(replace(scenario, delay_years=start_age - age))
        yield {
            "scenario": replace(scenario, delay_years=0).label,
            "from_age": age,
            "starts_at": start_age,
            "to_age": to_age,
            "patients": is_eligible.sum(),
            "risk_without": reference_states.risk[is_eligible].mean(),
            "risk_with": states.risk[is_eligible].mean(),
            "years_gained": (states.years_free - reference_states.years_free)[is_eligible].mean(),
        }
