"""Validation of an analysis's settings and data without running it, as in `chariot check`."""

from collections.abc import Sequence

from chariot.analyses.preflight import DataCheck, check_development_data, validate_model_config
from chariot.cohort.inputs.preparation import CohortTables, validate_cohort
from chariot.cohort.patients import Cohort
from chariot.errors import CheckResult, InputError
from chariot.pipeline.step import MAIN
from chariot.report.release import require_releasable_model
from chariot.study import StudyConfig
from chariot.targets import TARGETS, get_report_spec, import_target_module
from chariot.workflow.data_sources import require_same_sources
from chariot.workflow.releases import RELEASE_DIRECTORY
from chariot.workflow.runs import RunConfigs, get_target

MAX_SIMULATED_CHECK_ROWS = 20_000


def check_targets(study: StudyConfig, targets: Sequence[str]) -> CheckResult:
    """Validate the settings and data for `targets`, the analyses named on the command line.

    A target may need several runs, each a repeat of the analysis with its own settings. Return the
    errors and notes of all the runs, without duplicates.
    """
    runs = RunConfigs(study)
    result = CheckResult()
    # The target "figures" redraws figures from the tables that an earlier analysis exported.
    if "figures" in targets and not any(RELEASE_DIRECTORY.glob("**/tables")):
        result.errors.append(
            f"there are no released tables in {RELEASE_DIRECTORY / 'tables'}, which the target "
            "figures requires; use `chariot run` first"
        )
    run_names = dict.fromkeys(
        name for target in targets for name in _list_target_runs(target, study)
    )
    for name in run_names:
        try:
            run_result = check_run(runs, name)
            prefix = f"in {name}: " if len(run_names) > 1 and name != MAIN else ""
            # Runs derived from the main configuration repeat its errors; report each only once.
            result.errors += [
                prefix + message for message in run_result.errors if message not in result.errors
            ]
            result.notes += run_result.notes
            require_same_sources([name], runs)
        except InputError as error:
            result.errors.append(str(error))
    return CheckResult(list(dict.fromkeys(result.errors)), list(dict.fromkeys(result.notes)))


def _list_target_runs(target: str, study: StudyConfig) -> list[str]:
    """Return the names of the runs (sets of analysis settings) that `chariot run TARGET` needs.

    `TARGETS` are the optional analyses, which list their own runs. "all" needs only the main
    analysis. "figures" only redraws existing results, and needs none.
    """
    if target not in (valid_targets := ("all", "figures", *TARGETS)):
        raise InputError(
            f"there is no target named {target}; choose from {', '.join(valid_targets)}"
        )
    if target in TARGETS:
        return get_target(target).list_required_runs(study)
    return [MAIN] if target == "all" else []


def _check_development(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if `cohort` is inadequate to fit the model or pass disclosure control.

    `cohort` has the patients of one separately modelled `group`, such as one sex.
    """
    check_development_data(cohort, study, group)
    require_releasable_model(cohort, study, group)


def check_run(
    runs: RunConfigs,
    name: str,
    with_data: bool = True,
    sample: bool = False,
    tables: CohortTables | None = None,
) -> CheckResult:
    """Validate the settings of the analysis run `name` and, if `with_data`, its data.

    A run is one execution of an analysis with its own settings. That analysis (`target`) is either
    the main study or an optional one, such as external validation, which has its own checks.
    With `sample`, only a sample of the data's rows is read.
    `tables` are the cohort tables, if they are in memory.
    """
    study = runs[name]
    target = runs.target_by_run[name]
    validate_data = _check_development
    errors = validate_model_config(study)
    if target != MAIN:
        check_module = import_target_module(target, "check")
        validate_data = check_module.validate_data
        try:
            if config_errors := check_module.validate_config(study):
                errors += config_errors
            else:
                errors += get_report_spec(target).validate_config(study)
        except InputError as error:
            errors.append(str(error))
        # An analysis that simulates its own data has no input data to check.
        with_data = with_data and not get_target(target).generates_data
        if with_data and hasattr(check_module, "can_check_data"):
            with_data = check_module.can_check_data(study)
    # `validate_data` checks the data against the model, so it needs valid settings.
    result = (
        check_data(study, None if errors else validate_data, sample, tables)
        if with_data
        else CheckResult()
    )
    return CheckResult(errors + result.errors, result.notes)


def check_data(
    study: StudyConfig,
    validate_data: DataCheck | None,
    sample: bool = False,
    tables: CohortTables | None = None,
) -> CheckResult:
    """Validate the study's input: cohort tables, raw health records or synthetic data.

    - Raw records are checked by their headers and first rows.
    - Cohort tables (patients, treatment changes and visits) are read in full unless `sample`.
      They are `tables` if that is given, and otherwise the files that `study` names.
    - `validate_data`, if given, is called on each separately modelled group, such as one sex.
    """
    data = study.data
    if data.patients:
        return CheckResult(
            _validate_tables(
                tables or (data.patients, data.changes, data.visits), study, validate_data, sample
            )
        )
    result = CheckResult()
    if study.is_extracted:
        from chariot.extract.check import validate_records

        result = validate_records(study)
    if data.is_generated:
        if not sample and not result.errors:
            result.errors += _validate_generated_data(study, validate_data)
        result.notes.append(
            f"The generator will supply {study.synthetic.people:,} synthetic people."
        )
    return result


def _validate_tables(
    tables: CohortTables, study: StudyConfig, validate_data: DataCheck | None, sample: bool
) -> list[str]:
    """Return the errors in the cohort `tables`, and those that `validate_data` raises.

    `validate_data` is called on each separately modelled group of patients, such as one sex. With
    `sample`, only a sample of rows is read.
    """
    errors, cohorts = validate_cohort(tables, study, sample)
    for group, cohort in cohorts.items():
        try:
            if validate_data:
                validate_data(cohort, study, group)
        except InputError as error:
            errors.append(str(error))
    return errors


def _validate_generated_data(study: StudyConfig, validate_data: DataCheck | None) -> list[str]:
    """Simulate up to `MAX_SIMULATED_CHECK_ROWS` people, and return the errors in their tables."""
    from chariot.synthetic.tables import simulate_tables

    person_count = min(study.synthetic.people, MAX_SIMULATED_CHECK_ROWS)
    tables = simulate_tables(study.synthetic.model_copy(update={"people": person_count}))
    extracted_columns = {variable.name for variable in study.extraction.all_variables}
    # `is_extracted` means that the cohort will be derived from simulated raw health records.
    available = {"sex", *(extracted_columns if study.is_extracted else tables.patients)}
    if missing_columns := [name for name in study.columns if name not in available]:
        source = "extraction.variables" if study.is_extracted else "the generator's columns"
        return [f"predictors: {name} is not among {source}" for name in missing_columns]
    # The remaining checks are meaningful only for a full-size cohort with every predictor.
    if person_count < study.synthetic.people or not set(study.columns) <= set(tables.patients):
        return []
    return _validate_tables(
        (tables.patients, tables.changes, None), study, validate_data, sample=False
    )
