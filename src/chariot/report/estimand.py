"""The sentence that states the estimand at the top of a report."""

import pandas as pd

from chariot.analyses import schemas
from chariot.models.estimand import RISK_DESCRIPTIONS, Estimand, RiskType
from chariot.report.summary import ReportContext


def describe_estimand(context: ReportContext, default_risk_type: RiskType = "net_risk") -> str:
    """Return a sentence that states what the report's risks are.

    Results exported by older versions have no estimand table, so `default_risk_type` is assumed.
    """
    stored: pd.DataFrame = context[schemas.ESTIMAND]
    if len(stored):
        return f"Each risk is the {stored['description'].iloc[0]}."
    outcome = context.config.get("interventions", {}).get("outcome", Estimand.outcome)
    return f"Each risk is the {RISK_DESCRIPTIONS[default_risk_type].format(outcome)}."
