"""Configuration of the external validation run, derived from the saved model."""

from contextlib import suppress
from functools import partial

from chariot.errors import InputError
from chariot.study import StudyConfig
from chariot.study.base import Overrides, merge_config
from chariot.study.targets import RANDOM_SPLIT, HasColumn, Target


def _build_overrides(study: StudyConfig, has_column: HasColumn) -> Overrides:
    """Return the changes to the study's settings for external validation.

    They select the external data and adapt the predictors to those of the saved model. They also
    reset `split`, the study's development/validation design, to a plain random split. `has_column`
    tests whether the data contain a column.
    """
    from chariot.models.loading import load_file_or_score
    from chariot.models.validation_config import adapt_config_to_model

    base_overrides = merge_config(
        study.external.build_overrides(study.data.is_generated),
        {
            "split": RANDOM_SPLIT,
            "imputation": {"timing": "before_split"},  # every patient is a validation patient
        },
    )
    with suppress(InputError):  # an invalid model file is reported by a later check
        model = load_file_or_score(str(study.external.model), has_column)
        return merge_config(base_overrides, adapt_config_to_model(model, study, has_column))
    return base_overrides


TARGET = Target(
    lambda study: study.external,
    lambda study, has_column: {"external": partial(_build_overrides, study, has_column)},
    lambda _: ["external"],
    uses_external_data=True,
)
