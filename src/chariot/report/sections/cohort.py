"""Report sections on the population, baseline characteristics, incidence and imputation."""

import pandas as pd

from chariot.analyses import schemas
from chariot.report.figures import cohort as figures
from chariot.report.formatting import (
    blank_repeated_labels,
    format_list,
    format_measurements,
    format_number,
    format_table,
    pivot_cells,
)
from chariot.report.specs import FigureSpec, SectionSpec, TableMapping, TableSpec
from chariot.study import StudyConfig
from chariot.study.extraction import ExtractionConfig
from chariot.tables import TableSchema

DEFINITIONS_TABLE = TableSchema("population", ("about", "definition"))

CODELIST_SOURCES = TableSchema("codelist_sources", ("source", "lists"))


def describe_population(config: ExtractionConfig) -> str:
    """Describe the eligibility criteria and index date that `config` defines."""
    min_age, max_age = config.ages
    index_date_text = (
        config.index.description if config.index else "the first day on which all that held"
    )
    text = (
        f"People could enter if they were aged at least {min_age:g} and under {max_age:g}, and had "
        f"been registered for {config.registration_days} days, between "
        f"{config.study_start:%B %Y} and {config.study_end:%B %Y}. The index date was "
        f"{index_date_text}."
    )
    exclusion_labels = [criterion.label for criterion in config.exclude]
    # `exclusion` is a prior diagnosis, which applies only if it has lists of clinical codes.
    if config.exclusion.list_codelists(*config.record_sources):
        exclusion_labels.insert(0, f"a record of {config.exclusion.title} by the index date")
    for kind, labels in (
        ("Inclusion", [criterion.label for criterion in config.include]),
        ("Exclusion", exclusion_labels),
    ):
        text += f" {kind} criteria: {'; '.join(labels)}." if labels else ""
    return text


def describe_outcome(config: ExtractionConfig) -> str:
    """Describe the outcome and the record sources that were searched for it."""
    diagnosis_scope = (
        "primary diagnoses" if config.hospital_diagnoses == "primary" else "all diagnoses"
    )
    source_labels = {
        "primary_care": "primary care",
        "hospital": f"hospital admissions ({diagnosis_scope})",
        "death_record": "causes of death",
    }
    definition = config.outcome
    sources_text = format_list(
        source_labels[source]
        for source in config.record_sources
        if definition.list_codelists(source)
    )
    return (
        f"The outcome was the first record after the index date of: {definition.title}. It was "
        "sought in "
        f"{sources_text}, until death, the end of registration or the end of the study."
    )


def _build_definitions_table(study: StudyConfig, released: TableMapping) -> pd.DataFrame | None:
    """Tabulate the population and outcome definitions of a cohort extracted from health records.

    Returns None if the user supplied the cohort, in which case the results have no flow table.
    """
    if schemas.COHORT_FLOW not in released:
        return None
    rows = {
        "Population": describe_population(study.extraction),
        "Outcome": describe_outcome(study.extraction),
    }
    if unrecorded_titles := [study.columns[name].title for name in study.unrecorded_predictors]:
        rows["Not recorded"] = f"These data do not hold: {'; '.join(unrecorded_titles)}."
    return pd.DataFrame(rows.items(), columns=list(DEFINITIONS_TABLE.labels))


POPULATION_SPEC = TableSpec(
    DEFINITIONS_TABLE,
    "Population and outcome",
    "As the settings define them.",
    build=_build_definitions_table,
    view=format_table,
)


def _add_exclusion_counts(flow: pd.DataFrame) -> pd.DataFrame:
    """Add the number excluded at each eligibility criterion: the decrease in patients remaining."""
    return flow.assign(excluded=flow["remaining"].shift() - flow["remaining"])


def select_total_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a baseline characteristics table that give each population's total size.

    A population is a patient group (such as women), or its development or validation set. The total
    comes from the first continuous variable, follow-up time, because that is never missing. A
    binary outcome has a row of totals in its place.
    """
    # `RECORDED` marks the row that summarises a continuous variable's non-missing values.
    continuous_rows = table[schemas.extract_reserved_levels(table) == schemas.RECORDED]
    return continuous_rows.drop_duplicates(_list_population_columns(table))


def _list_population_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that identify a set of patients.

    These are `group` (such as women) and, if present, `part` (development or validation).
    """
    return [name for name in ("group", "part") if name in table]


def _add_percentages(table: pd.DataFrame) -> pd.DataFrame:
    """Insert a `percent` column after `patients` in a table of baseline characteristics.

    The denominator is the size of the row's population, such as all women in the development set.
    """
    keys = _list_population_columns(table)
    total = table[keys].merge(select_total_rows(table), how="left", on=keys)["patients"]
    percent = (100 * table["patients"] / total).round(2)
    table.insert(table.columns.get_loc("patients") + 1, "percent", percent)
    return table


def _format_characteristics(table: pd.DataFrame) -> pd.DataFrame:
    """Format baseline characteristics: median (quartiles) if continuous, otherwise n (%).

    There is one column per population, such as women. A binary variable shows only its "yes" level.
    """
    counts = table["patients"].map(format_number).replace("", "–") + table["percent"].map(
        lambda percent: f" ({percent:.1f}%)" if pd.notna(percent) else ""
    )

    def format_median(row: pd.Series) -> str:
        if pd.isna(row["centile_25"]):
            return "–"
        median, lower, upper = format_measurements(
            row["centile_50"], row["centile_25"], row["centile_75"]
        )
        return f"{median} ({lower} to {upper})"

    medians = table.apply(format_median, axis="columns")
    # `RECORDED` marks a continuous variable's summary row; `YES` and `NO` mark binary levels.
    level_kind = schemas.extract_reserved_levels(table)
    is_continuous = level_kind == schemas.RECORDED
    is_visible = (level_kind != schemas.NO) & (table["variable"] != schemas.TOTAL)
    level = (
        table["level"].mask(is_continuous, "median (quartiles)").mask(level_kind == schemas.YES, "")
    )
    # Each column heading is the population's name and size, as in "Women (N = 500)".
    total_indices = select_total_rows(table).index
    populations = table[_list_population_columns(table)].agg(", ".join, axis="columns")
    headings = (
        populations[total_indices]
        + " (N\N{NBSP}=\N{NBSP}"
        + table["patients"][total_indices].map(format_number)
        + ")"
    )
    heading_by_population = dict(zip(populations[total_indices], headings, strict=True))
    table = table.assign(level=level, heading=populations.map(heading_by_population))
    table = table.assign(variable_order=table["variable"].factorize()[0])
    table = table[is_visible].sort_values("variable_order", kind="stable")
    cells = counts.mask(is_continuous, medians)
    wide = pivot_cells(table, row_keys=["variable", "level"], column_key="heading", cells=cells)
    return blank_repeated_labels(wide, ["variable"])


def add_incidence_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Add the rate per 1,000 person-years, and round person-years to the nearest 10."""
    person_years = table["person_years"]
    return table.assign(
        person_years=person_years.round(-1), rate=1000 * table["events"] / person_years
    )


def _format_incidence(table: pd.DataFrame) -> pd.DataFrame:
    """Select the overall incidence rates, and those by data source (such as hospital records).

    The column `by` names what a row's rate is broken down by, and `level` gives the category.
    """
    rows = table[table["by"].isin([schemas.OVERALL, schemas.BY_SOURCE])]
    unused_columns = ["by"] if (rows["by"] == schemas.BY_SOURCE).any() else ["by", "level"]
    if rows["person_years"].isna().all():
        unused_columns += ["person_years", "rate"]  # withheld, or the outcome is binary
    return rows.drop(columns=unused_columns).rename(columns={"level": "source"})


CHARACTERISTICS_SPEC = TableSpec(
    schemas.CHARACTERISTICS,
    "The cohort at baseline",
    "Values as recorded, before any imputation. Percentages are of N.$outcome_period_note A dash "
    "withholds a count that would give a small one by subtraction. The file adds means, SDs and "
    "outer centiles.",
    derive_columns=_add_percentages,
    view=_format_characteristics,
)

COHORT_SECTION = SectionSpec(
    "The cohort",
    "Who was studied, and how often the outcome occurred.",
    (
        POPULATION_SPEC,
        TableSpec(
            schemas.COHORT_FLOW,
            "Cohort flow",
            "The patients left after each criterion.",
            derive_columns=_add_exclusion_counts,
        ),
        FigureSpec(
            "cohort_flow",
            "Cohort flow",
            "The patients left after each criterion, in the order applied.",
            (schemas.COHORT_FLOW,),
            figures.plot_cohort_flow,
        ),
        CHARACTERISTICS_SPEC,
        TableSpec(
            schemas.SPLIT_CHARACTERISTICS,
            "Development beside validation patients",
            "Look for differences in the $compared_variables, and in missing values."
            "$outcome_period_note A dash means that a count is small on one side, or would give a "
            "small one by subtraction, and so is withheld on both.",
            derive_columns=_add_percentages,
            view=_format_characteristics,
            is_collapsed=True,
        ),
        TableSpec(
            schemas.OUTSIDE_RANGE,
            "Values outside a predictor's range",
            "These were kept as recorded. Check that they are real: a wild value can weaken a "
            "coefficient.",
            view=format_table,
        ),
        TableSpec(
            schemas.INCIDENCE,
            "$incidence_title",
            "$incidence_caption",
            derive_columns=add_incidence_rates,
            view=_format_incidence,
        ),
        FigureSpec(
            "incidence",
            "Incidence",
            "Crude rates of a first event. Where sources are shown, an event can be in several.",
            (schemas.INCIDENCE,),
            figures.plot_incidence,
        ),
    ),
)


def _format_codelists(codes: pd.DataFrame) -> pd.DataFrame:
    """Return one row per codelist, with its source, matched patients and number of codes."""
    # Each codelist has one row per code, and a total row whose code is "all".
    code_counts = codes["list"].value_counts() - 1
    codelists = codes.loc[codes["code"] == "all", ["list", "source", "patients"]]
    return codelists.assign(codes=codelists["list"].map(code_counts))


def _build_codelist_sources(_: StudyConfig, released: TableMapping) -> pd.DataFrame | None:
    """Count the lists of clinical codes from each source, or return None if the study has none."""
    if schemas.CODELISTS not in released:
        return None
    sources = released[schemas.CODELISTS].drop_duplicates("list")["source"]
    return sources.value_counts().reset_index(name="lists")


RECORDS_SECTION = SectionSpec(
    "Records and codelists",
    "How the records were read.",
    (
        TableSpec(
            schemas.DATA_QUALITY,
            "Data quality",
            "Rows that were dropped or changed, by reason.",
            view=format_table,
        ),
        TableSpec(
            CODELIST_SOURCES,
            "Where the codelists came from",
            "Portable definitions have had no clinical review.",
            build=_build_codelist_sources,
            view=format_table,
        ),
        TableSpec(
            schemas.CODELISTS,
            "Codelists",
            "Where each list came from, and the patients in the data that it matched. The "
            "file gives every code and its term, for review.",
            view=_format_codelists,
            is_collapsed=True,
        ),
    ),
)


def _add_proportions(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column `share`: the patient count as a proportion of its denominator, `out_of`."""
    return table.assign(share=table["patients"] / table["out_of"])


IMPUTATION_SECTION = SectionSpec(
    "Missing values",
    "Missing predictors are imputed by chained equations, within each group. "
    "The equations assume that values are missing at random.",
    (
        TableSpec(
            schemas.IMPUTATION_METHOD,
            "Imputation method",
            "`matching` is predictive mean matching. `smcfcs` is substantive-model-compatible "
            "fully conditional specification, which preserves the model's non-linear terms. It "
            "needs the outcome, so `matching` replaces it if the imputation may not use that.",
            view=format_table,
        ),
        TableSpec(
            schemas.IMPUTATION_TRACE,
            "Imputation traces",
            "The mean and SD of the imputed values after each sweep of each chain.",
        ),
        FigureSpec(
            "imputation_trace",
            "Convergence",
            "Each line follows one chain's imputed values; for a category, whether they differ "
            "from its reference level. Converged chains mingle and show no trend.",
            (schemas.IMPUTATION_TRACE,),
            figures.plot_imputation_trace,
            split_by=("group",),
        ),
        TableSpec(
            schemas.IMPUTED_VALUES,
            "Observed and imputed values",
            "Patients at each level, or in the bar that starts at `value`. Chain 0 is observed.",
            derive_columns=_add_proportions,
        ),
        FigureSpec(
            "imputed_values",
            "Observed and imputed values",
            "Imputed values should be plausible. They need not match the observed ones, since "
            "the people who were measured differ from those who were not. A variable with few "
            "missing values is not shown.",
            (schemas.IMPUTED_VALUES,),
            figures.plot_imputed_values,
            split_by=("group",),
        ),
    ),
)
