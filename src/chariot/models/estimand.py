"""The estimand: what a model's predicted risk means."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from chariot.cohort.prepared import PreparedCohort
    from chariot.study.step_configs import AssemblyConfig, FitConfig

RiskType = Literal["net_risk", "cumulative_incidence", "probability"]
TreatmentStrategy = Literal["unchanged", "as_observed"]

RISK_DESCRIPTIONS: dict[RiskType, str] = {
    "net_risk": "net risk of {}, which treats any competing events as censoring",
    "cumulative_incidence": "cumulative incidence of {}, allowing for competing events",
    "probability": "probability of {}",
}
TREATMENT_DESCRIPTIONS: dict[TreatmentStrategy, str] = {
    "unchanged": "if treatment stays as it was at baseline",
    "as_observed": "under the care that the development patients received",
}


@dataclass(frozen=True)
class Estimand:
    """The quantity that a model predicts.

    Attributes
    ----------
    risk_type : {"net_risk", "cumulative_incidence", "probability"}
        Net risk is the risk if competing events could not occur. Cumulative incidence allows for
        them. A probability is of a binary outcome, so it has no prediction horizon.
    outcome : str
        A description of the outcome, such as "a heart attack or stroke".
    treatment : {"as_observed", "unchanged"}
        It is "unchanged" if the model was adjusted for treatment changes during follow-up.
    """

    risk_type: RiskType
    outcome: str = "the outcome"
    treatment: TreatmentStrategy = "as_observed"

    def to_record(self) -> dict[str, str]:
        """Return the attributes and their `description` in words, as a row for a result table."""
        return asdict(self) | {"description": str(self)}

    def __str__(self) -> str:
        risk = RISK_DESCRIPTIONS[self.risk_type].format(self.outcome)
        return f"{risk}, {TREATMENT_DESCRIPTIONS[self.treatment]}"


def select_risk_type(study: FitConfig, cohorts: Sequence[PreparedCohort]) -> RiskType:
    """Return the type of risk that `study` estimates from the patients in `cohorts`.

    It depends on all the patients, so it is the same however they are split for validation.
    """
    if study.model.is_binary:
        return "probability"
    is_competing_risk = study.model.competing_events == "model" and any(
        cohort.has_competing_events for cohort in cohorts
    )
    return "cumulative_incidence" if is_competing_risk else "net_risk"


def define_estimand(study: AssemblyConfig, cohorts: Sequence[PreparedCohort]) -> Estimand:
    """Return what a model predicts if it is developed on `cohorts` with the settings of `study`."""
    # Treatment changes during follow-up are adjusted for with fixed log hazard ratios (offsets). An
    # adjusted model predicts risk with treatment unchanged from baseline.
    has_offsets = any(study.model.log_hazard_ratios.values())
    is_adjusted = has_offsets and any(cohort.has_changes for cohort in cohorts)
    treatment: TreatmentStrategy = "unchanged" if is_adjusted else "as_observed"
    return Estimand(select_risk_type(study, cohorts), study.interventions.outcome, treatment)
