"""Checks of the settings and data, made before published risk scores are compared."""

from contextlib import suppress

from chariot.analyses.preflight import check_development_data, list_misspelling_errors
from chariot.cohort.patients import Cohort
from chariot.cohort.split import split_patients
from chariot.errors import InputError
from chariot.models.scores.inputs import MissingScoreInputError
from chariot.study import StudyConfig
from chariot.targets.scores.comparison import resolve_published_outcome
from chariot.targets.scores.inputs import load_supplied_risks
from chariot.targets.scores.settings import ScoresConfig


def validate_config(study: StudyConfig) -> list[str]:
    """Return an error message for each invalid equation, file, column or level in `scores`."""
    config = ScoresConfig.from_study(study)
    errors = []
    for score in config.equations:
        try:
            resolve_published_outcome(score)
        except InputError as error:
            errors.append(str(error))
    # `where` maps columns to the levels that define a subpopulation.
    referenced_columns = [
        name for subpopulation in config.subpopulations for name in subpopulation.where
    ]
    # A `supplied` score is one that the user computed. `excludes` names the columns that make a
    # patient ineligible for it.
    referenced_columns += [name for score in config.supplied for name in score.excludes]
    missing_files = [
        score.file for score in config.supplied if score.file and not score.file.is_file()
    ]
    level_errors = [
        f"scores.subpopulations: {name} has no level {level}"
        for subpopulation in config.subpopulations
        for name, levels in subpopulation.where.items()
        if name in study.columns
        # Report unknown levels only if others match, which suggests a typo. If none matches, the
        # subpopulation was presumably defined for a differently coded cohort.
        if 0 < len(set(levels) & set(study.columns[name].levels)) < len(levels)
        for level in levels
        if level not in study.columns[name].levels
    ]
    return [
        *errors,
        *(f"scores.supplied: file {file} does not exist" for file in missing_files),
        *list_misspelling_errors("scores", referenced_columns, study),
        *level_errors,
    ]


def validate_data(cohort: Cohort, study: StudyConfig, group: str) -> None:
    """Raise `InputError` if the development data or any risks supplied by the user are invalid.

    `group` names the separately modelled patients in `cohort`, such as women. Supplied risks are
    checked only for the validation patients, by loading them and discarding the result.
    """
    check_development_data(cohort, study, group)
    for score in ScoresConfig.from_study(study).supplied:
        with suppress(MissingScoreInputError):  # the comparison skips this score and reports why
            load_supplied_risks(
                score,
                cohort.patients[~split_patients(cohort.patients, study).is_development],
                study,
            )
