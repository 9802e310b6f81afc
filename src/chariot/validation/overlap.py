"""Detection of a saved model's development patients in a new cohort, to exclude them.

Two cohorts may both number their patients from 1, so equal ids are treated as the same person only
with further evidence.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from chariot.cohort.split import hash_patient_ids
from chariot.models.equation import Equation
from chariot.models.study_model import StudyModel
from chariot.stats.arrays import BoolArray
from chariot.study.step_configs import ExternalValidationConfig

# Cohen's kappa: 0 is chance agreement of predictor values, and 1 is perfect agreement.
MIN_AGREEMENT_KAPPA = 0.5
MIN_COMPARISON_COUNT = 10


@dataclass(frozen=True)
class CohortOverlap:
    """The patients excluded from external validation, and counts by reason."""

    is_excluded: BoolArray
    table: pd.DataFrame  # who, patients


class SourcePatients(NamedTuple):
    """The patients of the study that developed the model."""

    patids: pd.Series
    is_development: BoolArray
    predictors: pd.DataFrame | None


def find_overlap(
    patients: pd.DataFrame,
    model: StudyModel,
    equation: Equation,
    study: ExternalValidationConfig,
    source_patients: SourcePatients | None,
) -> CohortOverlap:
    """Identify the `patients` who were used to develop `model`, to exclude them from validation.

    `source_patients` are the patients of the earlier study (the "earlier run") that produced
    `model`. That study split them into a development set and a validation set.

    - If `source_patients` are given, they are matched to `patients` by id.
    - Otherwise, if both cohorts use the same ids, the split is reproduced. The development set
      consisted of the patients whose hashed id was at most `split_cut_off`.
    - Otherwise no patient is excluded.

    The setting `same_ids` states whether equal ids mean the same person, and is inferred if None.
    The result also counts the patients who are excluded and included, by reason.
    """
    config = study.external
    patids = patients["patid"]
    seed = model.source.split_seed
    is_excluded = np.zeros(len(patids), dtype=bool)
    counts = {}
    included_label = "Validated: the overlap is unknown, so some may have developed the model"
    has_same_ids = config.same_ids or _is_same_database(model, study)
    if not config.may_overlap:
        included_label = "Validated: the settings say that none can have developed the model"
    elif config.same_ids is False:
        pass  # the ids are not comparable, so the overlap is unknown
    elif source_patients:
        source_indices = pd.Index(source_patients.patids.astype(str)).get_indexer(
            patids.astype(str)
        )
        is_in_source = source_indices >= 0
        if (
            source_patients.predictors is not None
            and config.same_ids is None
            and is_in_source.any()
        ):
            source_predictors = source_patients.predictors.iloc[source_indices[is_in_source]]
            has_same_ids = _is_same_population(patients[is_in_source], source_predictors)
            if not has_same_ids:
                included_label = (
                    "Validated: those who share an id with the earlier run have other predictors"
                )
        if has_same_ids or not is_in_source.any():
            is_excluded = is_in_source & source_patients.is_development[source_indices]
            counts["Left out: developed the model, by the earlier run's list"] = is_excluded.sum()
            counts["Validated: were validation patients of the earlier run"] = np.sum(
                is_in_source & ~is_excluded
            )
            included_label = "Validated: were not in the earlier run"
    elif has_same_ids and seed is not None and equation.split_cut_off is not None:
        is_excluded = hash_patient_ids(patids, seed) <= equation.split_cut_off
        counts["Left out: would have developed the model, by its seed and cut-off"] = (
            is_excluded.sum()
        )
        included_label = "Validated: did not develop the model; how many validated it is unknown"
    counts[included_label] = len(patids) - sum(counts.values())
    return CohortOverlap(is_excluded, pd.DataFrame(counts.items(), columns=["who", "patients"]))


def _is_same_database(model: StudyModel, study: ExternalValidationConfig) -> bool:
    """Return whether the model's and the study's cohorts use the same patient ids.

    A cohort comes from the CPRD Aurum database, an OMOP database or a user's own tables. The ids
    are assumed to match if both cohorts come from Aurum, and both are real or both are synthetic.
    """
    # A model fitted to a user's tables does not record the date from which calendar time counts.
    is_model_from_tables = model.calendar and not model.calendar.origin
    is_either_from_tables = study.data.patients or is_model_from_tables
    is_either_from_omop = study.record_format == "omop" or model.source.omop
    are_both_from_aurum = not (is_either_from_tables or is_either_from_omop)
    return are_both_from_aurum and model.source.synthetic == study.data.is_synthetic


def _is_same_population(patients: pd.DataFrame, source_predictors: pd.DataFrame) -> bool:
    """Whether two cohorts' rows with the same id appear to be the same people.

    The two tables are aligned by id. They match if Cohen's kappa, pooled over the predictors,
    exceeds `MIN_AGREEMENT_KAPPA`.
    """
    observed_agreement, chance_agreement = [], []
    for name in source_predictors:
        new_values = _to_comparable_array(patients[name])
        source_values = _to_comparable_array(source_predictors[name])
        is_observed = pd.notna(new_values) & pd.notna(source_values)
        if is_observed.sum() >= MIN_COMPARISON_COUNT:
            new_values, source_values = new_values[is_observed], source_values[is_observed]
            observed_agreement.append(np.mean(new_values == source_values))
            # Estimate chance agreement by pairing each patient with a different patient.
            mismatched_values = np.roll(source_values, len(source_values) // 2)
            chance_agreement.append(np.mean(new_values == mismatched_values))
    kappa_numerator = sum(observed_agreement) - sum(chance_agreement)
    kappa_denominator = len(chance_agreement) - sum(chance_agreement)
    return kappa_numerator > MIN_AGREEMENT_KAPPA * kappa_denominator


def _to_comparable_array(values: pd.Series) -> np.ndarray:
    """Return `values` as an array for equality tests, with floats rounded to one decimal."""
    return values.round(1).to_numpy() if values.dtype.kind == "f" else values.to_numpy(object)
