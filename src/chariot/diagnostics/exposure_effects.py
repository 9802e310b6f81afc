"""Estimates of each exposure's effect from the data, to compare with the assumed effect."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from chariot.analyses.development import fit_likelihoods
from chariot.cohort.imputed import ImputedCohort
from chariot.cohort.patients import Cohort
from chariot.errors import InputError
from chariot.models.cox import CoxModel
from chariot.progress import track_progress
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.cox.likelihood import PartialLikelihood
from chariot.stats.cox.risk_sets import RiskSets
from chariot.stats.follow_up import FollowUp
from chariot.stats.formula.design_matrix import DesignMatrix
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.stats.pooling import apply_rubins_rules
from chariot.stats.treatment import UNKNOWN_STATUS
from chariot.study.step_configs import FitConfig
from chariot.tables import INTERVAL_COLUMNS

MAX_FIT_PATIENT_COUNT = 1_000_000
MIN_EVENT_COUNT = 10  # after a change, for its effect to be estimable


def estimate_exposure_effects(
    imputed: ImputedCohort, equation: CoxModel, study: FitConfig
) -> pd.DataFrame:
    """Estimate the hazard ratio of each treatment change, to compare with the assumed value.

    The Cox model `equation` adjusts for a change, such as starting a statin, by a fixed offset. It
    is refitted in each imputation with a time-varying covariate in place of each offset. All other
    coefficients are re-estimated too, because fixing them would bias the estimates towards the
    assumed values. A large cohort is subsampled systematically.
    """
    sampling_step = -(-len(imputed.observed) // MAX_FIT_PATIENT_COUNT)  # division, rounded up
    imputed = imputed.subset(np.arange(len(imputed.observed)) % sampling_step == 0)
    assumed_log_ratios = study.model.log_hazard_ratios
    # For each imputation and type of change, the number of events that occur after that change.
    event_counts = []
    has_changes = False
    for cohort in imputed:
        changes = _compute_change_covariates(cohort, study)
        has_changes |= any(values.any() for values in changes.values())
        # `changes` and `ends_in_event` have one value per interval of follow-up.
        ends_in_event = _split_follow_up(cohort.build_follow_up(assumed_log_ratios)).event
        event_counts.append(
            [np.count_nonzero(values[ends_in_event]) for values in changes.values()]
        )
    if not has_changes:
        return pd.DataFrame()
    table = pd.DataFrame(
        {"effect": list(assumed_log_ratios), "assumed": np.exp(list(assumed_log_ratios.values()))}
    )
    table["events"] = np.min(event_counts, axis=0)
    table[list(INTERVAL_COLUMNS)] = np.nan
    if (is_estimable := table["events"] >= MIN_EVENT_COUNT).any():
        with suppress(InputError):  # a fit that does not converge leaves the estimates empty
            table.loc[is_estimable, list(INTERVAL_COLUMNS)] = _fit_effects(
                imputed, equation, study
            )[is_estimable]
    return table


def _fit_effects(imputed: ImputedCohort, equation: CoxModel, study: FitConfig) -> FloatArray:
    """Return each exposure change's hazard ratio and 95% limits, pooled over imputations.

    The result has a row per entry in `model.effects`, which is NaN if it is not estimable.
    """
    likelihoods = (
        _build_likelihood(cohort, equation, study)
        for cohort in track_progress(imputed, "imputations refitted")
    )
    effect_slice = slice(-len(study.model.effects), None)  # the effects are the last columns
    estimates = []
    standard_errors = []
    for _, fit, weak_prior_columns in fit_likelihoods(likelihoods):
        is_non_estimable = np.isin(
            fit.terms.column_names, [*fit.aliased, *fit.infinite, *weak_prior_columns]
        )
        estimates.append(np.where(is_non_estimable, np.nan, fit.beta)[effect_slice])
        standard_errors.append(np.sqrt(np.diag(fit.covariance))[effect_slice])
    pooled = apply_rubins_rules(estimates, standard_errors)
    return np.exp([pooled.estimate, *pooled.interval]).T


def _build_likelihood(cohort: Cohort, equation: CoxModel, study: FitConfig) -> PartialLikelihood:
    """Build a start-stop Cox likelihood with exposure changes as time-varying covariates.

    An exposure is a treatment such as statins. The design columns are, in order:

    1. the columns of `equation`, with no penalty, which would leave confounding;
    2. indicators of each exposure's level at baseline;
    3. a time-varying covariate for each exposure change, such as starting a statin.
    """
    follow_up = cohort.build_follow_up(study.model.log_hazard_ratios)
    spec = equation.terms
    # Follow-up is split into intervals at each change. `indptr` has the index of each patient's
    # first interval, so `patient_indices` has the patient of each interval.
    patient_indices = np.repeat(np.arange(len(cohort)), np.diff(follow_up.indptr))
    extra_columns: dict[str, np.ndarray] = {
        name: indicator[patient_indices].astype(np.int8)
        for name, indicator in _iter_baseline_indicators(cohort, study)
    }
    extra_columns |= _compute_change_covariates(cohort, study)
    # Add each extra column to the model's specification as a linear main effect.
    joint_spec = ModelSpec(
        bases=(*spec.bases, *(Basis(variable=name) for name in extra_columns)),
        columns=(*spec.columns, *((name,) for name in extra_columns)),
    )
    rows = cohort.patients[spec.variables].iloc[patient_indices].assign(**extra_columns)
    risk_sets = RiskSets(_split_follow_up(follow_up))
    return PartialLikelihood(DesignMatrix(joint_spec, rows), risk_sets)


def _split_follow_up(follow_up: FollowUp) -> FollowUp:
    """Convert follow-up to one start-stop row per interval between exposure changes.

    `indptr` has the index of each patient's first interval. A patient's event belongs to their last
    interval, and the fixed offsets for the changes are dropped.
    """
    event = np.zeros(len(follow_up.stop), dtype=bool)
    event[follow_up.indptr[1:] - 1] = follow_up.event
    return FollowUp.from_times(follow_up.stop, event, follow_up.start)


def _compute_change_covariates(cohort: Cohort, study: FitConfig) -> dict[str, FloatArray]:
    """Return a time-varying covariate for each treatment effect, with a value per interval.

    It is 1 after the change that the effect describes (such as starting a drug), -1 after the
    reverse change, and otherwise 0. It is obtained as the model offset that results from setting
    this effect's log hazard ratio to 1 and all the others to 0.
    """
    zeros = dict.fromkeys(study.model.effects, 0.0)
    return {f"(change {name})": cohort.build_follow_up(zeros | {name: 1}).offset for name in zeros}


def _iter_baseline_indicators(cohort: Cohort, study: FitConfig) -> Iterator[tuple[str, BoolArray]]:
    """Yield (column name, indicator) for each exposure's non-reference statuses on day 0.

    An exposure is a treatment or habit, and its status is a level, such as user or non-user.

    The indicators adjust for confounding when the effects of later changes are estimated: for
    example, only a baseline non-user can start a drug. Records after day 0 are ignored, because
    having one implies survival until then. An indicator may duplicate a model term; the fit then
    drops it as collinear.
    """
    baseline_cohort = replace(cohort, changes=cohort.changes[cohort.changes["day"] == 0])
    statuses = baseline_cohort.build_treatment_follow_up(
        study.model.log_hazard_ratios
    ).starting_status
    for name, exposure in study.model.all_exposures.items():
        for status in (UNKNOWN_STATUS, *range(1, len(exposure.levels))):
            yield f"(baseline {name} {status})", statuses[name] == status
