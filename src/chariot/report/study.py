"""Report specification of the main study: model development and internal validation."""

from chariot.report.sections.cohort import COHORT_SECTION, IMPUTATION_SECTION, RECORDS_SECTION
from chariot.report.sections.design import DESIGN_SECTION
from chariot.report.sections.diagnostics import (
    ADDITIONAL_MEASURES_SECTION,
    COMPETING_EVENTS_SECTION,
    COUNTERFACTUAL_SECTION,
    STABILITY_SECTION,
)
from chariot.report.sections.findings import build_study_overview
from chariot.report.sections.interventions import INTERVENTIONS_SECTION, VISITS_SECTION
from chariot.report.sections.manuscript import MANUSCRIPT_SECTION
from chariot.report.sections.model import MODEL_SECTION
from chariot.report.sections.validation import CUMULATIVE_INCIDENCE_SECTION, VALIDATION_SECTION
from chariot.report.specs import ReportSpec

REPORT_SPEC = ReportSpec(
    "Development and internal validation",
    (
        COHORT_SECTION,
        IMPUTATION_SECTION,
        MODEL_SECTION,
        DESIGN_SECTION,
        VALIDATION_SECTION,
        ADDITIONAL_MEASURES_SECTION,
        CUMULATIVE_INCIDENCE_SECTION,
        INTERVENTIONS_SECTION,
        VISITS_SECTION,
        COUNTERFACTUAL_SECTION,
        STABILITY_SECTION,
        COMPETING_EVENTS_SECTION,
        RECORDS_SECTION,
        MANUSCRIPT_SECTION,
    ),
    build_study_overview,
)
