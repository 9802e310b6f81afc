"""Key results and warnings for the report of an internal or external validation."""

from collections.abc import Iterable

from chariot.analyses import schemas
from chariot.report import summary, warnings
from chariot.report.formatting import CONCORDANCE, format_horizon_clause
from chariot.report.sections.design import get_validation_design
from chariot.report.summary import ReportContext, ReportSummary, ReportWarning
from chariot.report.terminology import get_terminology

SUMMARY_MEASURES = (CONCORDANCE, "observed_over_expected", "intercept", "slope")
DESIGN_DESCRIPTIONS = {
    "random": "in patients who were held out at random",
    "temporal": "in later patients, who were held out",
    "cross_validation": "by cross-validation",
    "bootstrap": "corrected for optimism by the bootstrap, with cross-validated net benefit",
    "apparent_bootstrap": "in the development patients, corrected for optimism except in net "
    "benefit",
    "clusters": "with each cluster left out in turn",
}


def format_performance_caption(context: ReportContext, years: float, design_text: str) -> str:
    """Return the caption of the performance summary: its horizon, estimand and validation design.

    Validation can use counterfactual event times: those expected had treatment never changed. The
    column `rescaled` records whether it did. `years` is NaN if there is no horizon.
    """
    rescaling_clause = (
        ", had treatment not changed" if context[schemas.RESCALING]["rescaled"].any() else ""
    )
    clauses = format_horizon_clause("at", years) + rescaling_clause
    return f"Performance{clauses}{',' if clauses else ''} {design_text}."


def build_validation_overview(
    context: ReportContext, design_text: str, model_warnings: Iterable[ReportWarning]
) -> ReportSummary:
    """Summarise a validation: counts, performance, net benefit and warnings.

    `design_text` describes the validation design. `model_warnings` are listed first.
    """
    overall_rows = context[schemas.INCIDENCE][context[schemas.INCIDENCE]["by"] == schemas.OVERALL]
    years, performance = summary.build_validation_columns(context, SUMMARY_MEASURES)
    terminology = get_terminology(context.numeric_tables)
    count_headings = {"patients": "People", "events": terminology.event_count_heading}
    columns = summary.build_count_columns(overall_rows, count_headings) | performance
    return ReportSummary(
        format_performance_caption(context, years, design_text),
        summary.concat_columns(columns | summary.build_net_benefit_columns(context, years)),
        [
            *model_warnings,
            *warnings.list_unmarked_competing_event_warnings(context),
            *warnings.list_calibration_difference_warnings(context),
            *warnings.list_net_benefit_difference_warnings(context),
            *warnings.list_data_quality_warnings(context),
            *warnings.list_estimability_warnings(context, schemas.PERFORMANCE, SUMMARY_MEASURES),
            *warnings.list_calibration_warnings(context, schemas.PERFORMANCE),
            *warnings.list_net_benefit_warnings(context, years),
            *warnings.list_subgroup_warnings(
                context, schemas.SUBGROUP_PERFORMANCE, ("group", "subgroup", "level"), "subgroups"
            ),
            *warnings.list_rescaling_warnings(context),
            *warnings.list_proportional_hazards_warnings(context, schemas.PROPORTIONAL_HAZARDS),
            *warnings.list_instability_warnings(context),
            *warnings.list_competing_event_warnings(context),
        ],
    )


def build_study_overview(context: ReportContext) -> ReportSummary:
    """Build the main study's report summary, with warnings on sample size and coefficients."""
    model_warnings = (
        *warnings.list_sample_size_warnings(context),
        *warnings.list_missing_coefficient_warnings(context, schemas.COEFFICIENTS),
        *warnings.list_competing_hazard_warnings(context),
    )
    return build_validation_overview(
        context, DESIGN_DESCRIPTIONS[get_validation_design(context.numeric_tables)], model_warnings
    )
