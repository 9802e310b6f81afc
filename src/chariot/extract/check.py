"""Preflight checks of the source records and codelists."""

from chariot.errors import CheckResult, InputError
from chariot.extract.codelists.concept_sets import read_concept_set
from chariot.extract.codelists.readers import read_codelist
from chariot.extract.codelists.resolver import resolve_codelists, store_codes
from chariot.extract.codelists.sources import find_codelist_sources
from chariot.extract.database import connect_database
from chariot.extract.derived import list_derivation_errors
from chariot.extract.rejected_values import iter_measurement_usages
from chariot.extract.sources import open_record_source
from chariot.study import StudyConfig
from chariot.study.extraction import RECORD_SOURCES, CodelistFile, ExtractionConfig
from chariot.study.loading import load_study

MULTI_UNIT_CODELISTS = ("weight", "height", "hba1c")


def validate_records(study: StudyConfig) -> CheckResult:
    """Check the extraction settings, the codelists and a sample of the raw patient records.

    Synthetic records do not exist until the workflow generates them, so in that case only the
    settings and codelists are checked.
    """
    config = study.extraction
    variable_names = {variable.name for variable in config.all_variables}
    result = CheckResult(
        errors=[
            f"predictors: {predictor.name} is not extracted; add it to extraction.more_variables"
            for predictor in study.predictors
            if predictor.name not in variable_names
        ]
        + list_derivation_errors(config),
        notes=_list_unit_warnings(config) + _list_prevalent_outcome_warnings(config),
    )
    if study.data.records_location is None:
        result.errors += _list_codelist_errors(config)
        return result
    source = open_record_source(study, study.data.records_location)
    result.errors += source.errors
    if not source.parts:  # no patient-level data to sample
        return result
    with connect_database(config.memory_limit, threads=2) as database:
        resolution = resolve_codelists(config, source.open_vocabulary(database))
        errors, notes = source.validate_sample(
            study, database, store_codes(database, resolution.codelists)
        )
    result.errors = list(dict.fromkeys([*result.errors, *errors, *resolution.errors]))
    result.notes += resolution.notes
    if portable_count := sum(codelist.is_portable for codelist in resolution.codelists.values()):
        # A "portable" codelist is built in. Its rules were written by a language model.
        result.notes.append(
            f"{portable_count} of the {len(resolution.codelists)} codelists are built-in portable "
            "definitions, which are model-labelled and have had no clinical review."
        )
    result.notes += notes
    return result


def _list_prevalent_outcome_warnings(config: ExtractionConfig) -> list[str]:
    """Warn if no exclusion criterion removes patients who had the outcome before entry."""
    default_config = load_study({}).extraction  # with no user settings
    excluded_codelists = {
        name for criterion in config.exclude for (name,) in criterion.codelist_groups
    }
    # `config.exclusion` is a second setting that excludes prior diagnoses. By default it lists
    # those of the default outcome, so that default does not count if the outcome was changed.
    is_stale_default = (
        config.exclusion == default_config.exclusion and config.outcome != default_config.outcome
    )
    has_exclusion = config.exclusion.list_codelists(*RECORD_SOURCES) and not is_stale_default
    if has_exclusion or excluded_codelists & {*config.outcome.list_codelists(*RECORD_SOURCES)}:
        return []
    return [
        "No criterion of extraction.exclude names the outcome's codelists, so patients with the "
        "outcome before their index date may enter the cohort, and a repeated record would count "
        "as an incident event."
    ]


def _list_codelist_errors(config: ExtractionConfig) -> list[str]:
    """Return the errors from locating and parsing the codelists of a study on synthetic data.

    The codes are not looked up, because the code dictionaries have not been generated yet.
    """
    codelist_sources = find_codelist_sources(config, is_synthetic=True)
    for source in codelist_sources.sources.values():
        try:
            # `read_concept_set` parses an OMOP concept set, and returns [] for any other format.
            if isinstance(source, CodelistFile) and not read_concept_set(source):
                read_codelist(source)
        except InputError as error:
            codelist_sources.errors.append(str(error))
    return codelist_sources.errors


def _list_unit_warnings(config: ExtractionConfig) -> list[str]:
    """Warn about measurements that are often in mixed units but have no unit conversion."""
    return [
        f"The {usage.owner_label} uses {measurement.codelist} values without unit conversion, so "
        "the run fails if their units differ. Set its `unit` to convert them."
        for usage in iter_measurement_usages(config)
        if (measurement := usage.measurement).codelist in MULTI_UNIT_CODELISTS
        and not measurement.has_unit_conversion
    ]
