"""Paired comparison of models that were developed and validated in the same patients."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

import pandas as pd

from chariot.analyses import schemas
from chariot.api.results import Results
from chariot.cohort.patients import format_group_label
from chariot.errors import InputError, raise_if_errors
from chariot.metrics.evaluator import EvaluationData
from chariot.metrics.performance import ESTIMATE_COLUMNS, MetricDifferenceEstimator
from chariot.metrics.registry import add_wolbers_c
from chariot.pipeline.step import MAIN
from chariot.progress import enable_progress_logging
from chariot.tables import concat_frames
from chariot.validation.predictions import compute_metric_tables

COMPARED_MEASURES = ("harrell_c", "auc", "brier", "scaled_brier", "net_benefit")
COLUMNS = ["model", "reference", "group", "years", "measure", *ESTIMATE_COLUMNS, "note"]


@enable_progress_logging()
def compare_models(results: Mapping[str, Results]) -> pd.DataFrame:
    """Estimate how much better or worse each model performs than the first, in new patients.

    Differences are paired, and pooled over imputations. They use the held-out patients of a random
    or temporal split, and out-of-fold predictions under every other design.

    Parameters
    ----------
    results : mapping of str to Results
        Results of `chariot.develop`, by model name. All must have the same patients, outcome,
        horizons, ``split``, ``imputation.timing`` and ``imputation.use_outcome``. The first is the
        reference.

    Returns
    -------
    DataFrame
        One row per model, patient group, horizon and measure. ``estimate`` is the model's value
        minus the reference's, with 95% confidence limits in ``lower`` and ``upper``. A gain is
        positive, except for ``brier``. ``net_benefit`` is at the reference's
        ``validation.threshold``.

    Raises
    ------
    InputError
        If there are fewer than two models, or if they were not validated in the same way.

    Examples
    --------
    >>> import numpy as np, pandas as pd, chariot
    >>> rng = np.random.default_rng(1)
    >>> patients = pd.DataFrame(rng.normal(size=(1000, 2)), columns=["age", "marker"])
    >>> patients["event"] = rng.random(1000) < 1 / (1 + np.exp(-patients.age - patients.marker))
    >>> base, extended = (
    ...     chariot.develop(patients, formula, model={"family": "logistic"})
    ...     for formula in ("age", "age + marker")
    ... )
    >>> differences = compare_models({"base": base, "extended": extended})
    >>> bool(differences.set_index("measure").lower["auc"] > 0)
    True
    """
    if not (
        isinstance(results, Mapping)
        and len(results) >= 2
        and all(isinstance(value, Results) and value.target == MAIN for value in results.values())
    ):
        raise InputError(
            "results must map two or more names to results of chariot.develop, as in "
            '{"base": results, "extended": other_results}'
        )
    (reference_name, reference), *others = results.items()
    raise_if_errors(
        [
            f"{name} and {reference_name} differ in {setting}; develop both with the same value"
            for name, other in others
            for setting in _list_different_settings(other, reference)
        ]
    )
    study = reference.study
    frames = []
    for group in study.groups:
        reference_patients, reference_samples = reference.predict_validation_patients(group)
        measures = add_wolbers_c(COMPARED_MEASURES, reference_samples[0].outcomes)
        for name, other in others:
            patients, samples = other.predict_validation_patients(group)
            if not patients.equals(reference_patients):
                raise InputError(
                    f"{name} and {reference_name} were validated in different patients or with "
                    "different outcomes; develop both from the same table, and do not use "
                    "imputation.method: complete_cases if their predictors have missing values"
                )
            pairs = _iter_paired_samples(reference_samples, samples, study.validation.threshold)
            estimators = {schemas.PERFORMANCE: MetricDifferenceEstimator(*measures)}
            (rows,) = compute_metric_tables(pairs, estimators, study).values()
            label = format_group_label(study, group)
            frames.append(rows.assign(model=name, reference=reference_name, group=label))
    return concat_frames(frames).reindex(columns=COLUMNS)


def _list_different_settings(results: Results, reference: Results) -> list[str]:
    """Return the names of the settings that must agree for a paired comparison, but do not."""
    settings = (
        *("split", "groups", "validation.years", "model.is_binary"),
        *("model.competing_events", "model.log_hazard_ratios"),
        # A difference in how imputation uses the outcome would appear as a gain or loss of skill.
        *("imputation.timing", "imputation.use_outcome"),
    )
    return [
        setting
        for setting in settings
        if attrgetter(setting)(results.study) != attrgetter(setting)(reference.study)
    ]


def _iter_paired_samples(
    reference_samples: Sequence[EvaluationData],
    samples: Sequence[EvaluationData],
    threshold: float,
) -> Iterator[EvaluationData]:
    """Yield the outcomes with both models' risks, for each repeat and imputation.

    A model with no missing values has fewer samples. Each of its samples is then paired with all
    the other model's samples from the same repeat of cross-validation, which are consecutive.
    """
    pair_count = max(len(reference_samples), len(samples))
    for index in range(pair_count):
        reference = reference_samples[index * len(reference_samples) // pair_count]
        sample = samples[index * len(samples) // pair_count]
        models = {"reference": reference.risks, "model": sample.risks}
        yield EvaluationData(
            reference.outcomes,
            {name: risks.with_threshold(threshold) for name, risks in models.items()},
        )
