"""Assembly of a patient group's data from the artifacts of earlier steps."""

import operator
from functools import reduce

from chariot.analyses.group import GroupData
from chariot.pipeline.step import StepInputs
from chariot.study.step_configs import CohortConfig


def load_group[Config: CohortConfig](
    config: Config, inputs: StepInputs, name: str = ""
) -> GroupData[Config]:
    """Return the data of the patient group `name`, such as "female" (default: `inputs.group`).

    Imputations are included only if the current step depends on the step "impute". The data split
    and the fitted model are included only if it depends on "fit_model".
    """
    name = name or inputs.group
    (cohorts,) = inputs.load_artifacts("prepare_cohort")
    batches = inputs.load_artifacts("impute", name)
    imputations = reduce(operator.add, batches) if batches else ()
    data_split, fit_result = next(iter(inputs.load_artifacts("fit_model", name)), (None, None))
    return GroupData(config, name, cohorts[name], imputations, data_split, fit_result)


def load_groups[Config: CohortConfig](
    config: Config, inputs: StepInputs
) -> list[GroupData[Config]]:
    """Return every patient group of the study, such as women and men."""
    return [load_group(config, inputs, name) for name in config.groups]
