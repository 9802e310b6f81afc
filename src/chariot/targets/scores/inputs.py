"""The inputs of published equations, and predicted risks that were computed outside chariot."""

import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.cohort.inputs.cohort_tables import CohortTableReader
from chariot.cohort.patients import Cohort
from chariot.errors import InputError, raise_if_errors
from chariot.models.scores.inputs import MissingScoreInputError, ScoreInputBuilder
from chariot.stats.arrays import FloatArray
from chariot.study.cohort import Predictor
from chariot.study.step_configs import CohortConfig, FitConfig, PreparationConfig
from chariot.targets.scores.settings import ScoresConfig, SuppliedScoreConfig


def build_score_inputs(cohort: Cohort, study: FitConfig) -> ScoreInputBuilder:
    """Return an object that derives the inputs of published risk scores from `cohort`."""
    config = ScoresConfig.from_study(study)
    return ScoreInputBuilder(cohort, study, config.risk_region, config.black_ethnicities)


def require_black_ethnicity_level(study: CohortConfig) -> None:
    """Raise `MissingScoreInputError` if `scores.black_ethnicities` matches no ethnicity level.

    Otherwise a spelling mismatch would assign every patient the equations for white patients.
    """
    ethnicity = study.columns.get("ethnicity")
    black_levels = ScoresConfig.from_study(study).black_ethnicities
    if ethnicity and black_levels and set(black_levels).isdisjoint(ethnicity.levels):
        raise MissingScoreInputError(
            "scores.black_ethnicities names no level of ethnicity; list the levels that are black, "
            "or give [] if there are none"
        )


def load_supplied_risks(
    score: SuppliedScoreConfig, patients: pd.DataFrame, study: PreparationConfig
) -> FloatArray:
    """Return the risks that the user computed with an external score, as probabilities.

    They come from a file or from a column of `patients`. A patient without a risk gets NaN.
    """
    if score.file:
        raw_values = _read_risk_file(score, study).reindex(patients["patid"].astype(str))
    elif score.column in patients:
        raw_values = patients[score.column]
    else:
        raise MissingScoreInputError(f"the patients have no column {score.column}")
    if not pd.api.types.is_numeric_dtype(raw_values):
        raise InputError(f"scores.supplied: column {score.column} must be numeric")
    risk = raw_values.to_numpy(dtype=float) / (100 if score.percent else 1)
    if np.isnan(risk).all():
        raise InputError(
            f"{score.column}: no validation patient has a risk; check that the patid values match"
        )
    if np.nanmin(risk) < 0 or np.nanmax(risk) > 1:
        range_text = (
            "0 to 100, as percentages" if score.percent else "0 to 1, or set `percent: true`"
        )
        raise InputError(f"{score.column}: the supplied risks must be in the range {range_text}")
    if score.percent and np.nanmax(risk) <= 0.01:
        raise InputError(
            f"{score.column}: no risk is above 1%, so these are not percentages; "
            "set `percent: false`"
        )
    return risk


def _read_risk_file(score: SuppliedScoreConfig, study: PreparationConfig) -> pd.Series:
    """Read a user-supplied risk score from `score.file`, as a Series indexed by patient id."""
    assert score.file
    table = CohortTableReader(
        score.file,
        name="risks",
        columns=[Predictor(name=score.column, type="number")],
        required_columns=[score.column],
        study=study,
    )
    batches = [pa.table(batch) for batch in table.iter_batches()]
    raise_if_errors(table.errors)
    if not batches:
        raise InputError(f"{score.file}: there are no rows below the header")
    risks = pa.concat_tables(batches).to_pandas().set_index("patid")[score.column]
    if not risks.index.is_unique:
        raise InputError(f"{score.file}: a patid is repeated; supply one row per patient")
    return risks
