"""The words in a report that depend on what its model predicts.

The titles and captions in a `ReportSpec` refer to a field of `Terminology` as `$name`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from string import Template

import pandas as pd

from chariot.analyses import schemas
from chariot.models.estimand import RiskType
from chariot.tables import TableSchema


@dataclass(frozen=True)
class Terminology:
    """Phrases and sentences for one type of risk. The defaults are those for net risk."""

    has_follow_up: bool = True
    # The cohort
    over_follow_up: str = " over all follow-up"
    event_count_heading: str = "Events in all follow-up"
    fitted_events_note: str = " The events are those in the follow-up that was fitted."
    cohort_design: str = "The patients were analysed as a cohort, followed from entry."
    compared_variables: str = "outcome, follow-up and predictors"
    outcome_period_note: str = " The outcome is over all follow-up."
    incidence_title: str = "Events and follow-up"
    incidence_caption: str = (
        "The rate is per 1,000 person-years, over all follow-up. The file has any rates by age and "
        "by year."
    )
    time_origin: str = "when their follow-up began"
    study_dates: str = "the first and last dates of entry, and the end of follow-up"
    during_follow_up: str = " during follow-up"
    and_censoring: str = " and censoring"
    censoring_method: str = "Censored patients counted for as long as they were followed."
    horizon_prompt: str = "say why that horizon"
    # The model
    model: str = "a Cox model"
    models: str = "Cox models"
    model_baseline: str = "a baseline hazard in steps of enough events"
    sample_size_criteria: str = "two criteria for overfitting"
    fitting_method: str = "with Efron's method for ties"
    ratio_title: str = "Hazard ratios"
    ratio_note: str = ""
    coefficient_scale: str = "Log hazard ratios"
    imputation_outcome: str = "the event indicator and the Nelson-Aalen cumulative hazard"
    competing_event_method: str = "Death from another cause was treated as censoring."
    effect_method: str = "hazard ratios first, then odds ratios, then risk ratios."
    offset_note: str = "The risk layer's are fixed offsets for changes during follow-up. "
    # The validation
    performance_title: str = "Performance at each horizon"
    performance_note: str = "No follow-up beyond a horizon is used."
    additional_measures_title: str = "Discrimination and overall accuracy"
    additional_measures_note: str = (
        "Uno's C, the AUC and the Brier score weight for censoring. D is the log hazard ratio "
        "between the upper and lower half of risks."
    )
    concordance_definition: str = (
        "Harrell's C is the chance that, of two patients, the one with the earlier event had the "
        "higher risk."
    )
    harrell_c: str = "Harrell's C"
    by_horizon: str = " by the horizon"
    last_horizon_note: str = (
        "At the longest horizon that has estimates. The file has every horizon."
    )
    observed_risk_method: str = ""
    recalibrated_level: str = "baseline hazard"
    recalibration_note: str = "Recalibration keeps the order of the risks, so it cannot change C."

    def substitute(self, text: str) -> str:
        """Replace each `$name` in `text` with the field of that name."""
        return Template(text).substitute(asdict(self))


NET_RISK = Terminology()
CUMULATIVE_INCIDENCE = replace(
    NET_RISK,
    model="a pair of cause-specific Cox models (of the outcome and of the competing event)",
    models="cause-specific Cox models",
    ratio_title="Cause-specific hazard ratios of the outcome",
    ratio_note="Nor are they ratios of cumulative incidence.",
    coefficient_scale="Log cause-specific hazard ratios of the outcome",
    imputation_outcome="each cause's event indicator and Nelson-Aalen cumulative hazard",
    competing_event_method=(
        "Death from another cause was a competing event, and we predicted the cumulative incidence "
        "of the outcome."
    ),
    effect_method=(
        "hazard ratios first, then odds ratios, then risk ratios. Together they change only the "
        "outcome's hazard, and not that of the competing event."
    ),
    performance_note=(
        "No follow-up beyond a horizon is used. Observed risk is the Aalen-Johansen estimate, and "
        "the slope and smooth curves come from Fine-Gray models. Wolbers's C counts a patient with "
        "a competing event as never having the outcome. The cause-specific Harrell's C censors "
        "them instead, so it does not measure how well cumulative incidence is ranked."
    ),
    additional_measures_note=(
        "The AUC and the Brier score weight for censoring, and count a patient with a competing "
        "event as free of the outcome."
    ),
    concordance_definition=(
        "The cause-specific Harrell's C is the chance that, of two patients, the one with the "
        "earlier outcome had the higher risk. Unlike Wolbers's C, it censors competing events."
    ),
    harrell_c="Cause-specific Harrell's C",
    observed_risk_method=(
        "Observed risk was the Aalen-Johansen estimate, and the calibration slope and curves came "
        "from Fine-Gray models. Harrell's C censored competing events, and Wolbers's C did not."
    ),
    recalibrated_level="baseline hazard of each event",
    recalibration_note="Rebalancing the two hazards can reorder the risks, and so change C.",
)
PROBABILITY = replace(
    NET_RISK,
    has_follow_up=False,
    over_follow_up="",
    event_count_heading="Events",
    fitted_events_note="",
    cohort_design="The patients were analysed as one sample, with a binary outcome.",
    compared_variables="outcome and predictors",
    outcome_period_note="",
    incidence_title="Events",
    incidence_caption="The patients, and how many of them had the outcome.",
    time_origin="when the predictors and the outcome were recorded",
    study_dates="the first and last dates of entry, and of recording the outcome",
    during_follow_up="",
    and_censoring="",
    censoring_method="",
    horizon_prompt="say how long after the predictors the outcome was established, and why",
    model="a logistic regression model",
    models="logistic regression models",
    model_baseline="an intercept",
    sample_size_criteria="three criteria (two for overfitting, one for the overall risk)",
    fitting_method="by maximum likelihood",
    coefficient_scale="Log odds ratios",
    imputation_outcome="the outcome",
    competing_event_method="The outcome was binary, and was known for every patient.",
    effect_method="odds ratios before risk ratios.",
    offset_note="",
    performance_title="Performance",
    performance_note=(
        "The calibration intercept is estimated with the slope fixed at 1, and should be near 0."
    ),
    additional_measures_title="Overall accuracy",
    additional_measures_note="",
    concordance_definition=(
        "The AUC is the chance that a patient with the outcome had a higher risk than one without."
    ),
    by_horizon="",
    last_horizon_note="",
    recalibrated_level="intercept",
)
TERMINOLOGIES: dict[RiskType, Terminology] = {
    "net_risk": NET_RISK,
    "cumulative_incidence": CUMULATIVE_INCIDENCE,
    "probability": PROBABILITY,
}


def get_terminology(released: Mapping[TableSchema, pd.DataFrame]) -> Terminology:
    """Return the terminology for the type of risk that the `released` result tables describe.

    Results from older versions of chariot have no estimand table, and describe net risk.
    """
    if schemas.ESTIMAND not in released:
        return NET_RISK
    return TERMINOLOGIES[released[schemas.ESTIMAND]["risk_type"].iloc[0]]
