"""Preparation of machine-learning features, by missing data rules fitted to the training set."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from chariot.cohort.patients import Cohort, build_group_formula
from chariot.stats.arrays import BoolArray
from chariot.stats.disclosure_rules import count_non_modal_values
from chariot.stats.formula.formula import parse_formula
from chariot.stats.imputation.mice import MiceImputer
from chariot.study.step_configs import CohortConfig
from chariot.targets.learners.settings import LearnersConfig

IMPUTATION_COUNT = ITERATION_COUNT = 5


@dataclass(frozen=True)
class FeatureSet:
    """A numeric feature matrix, with a record of the patients and predictors excluded from it."""

    table: pd.DataFrame  # numeric, with no missing values; indexed like the cohort's patients
    row_mask: BoolArray  # which rows of the input cohort were retained
    dropped_predictors: list[str]  # the titles of predictors with too many missing values
    # Maps each indicator column to its categorical predictor.
    predictor_by_indicator: dict[str, str]


def prepare_features(
    cohort: Cohort, training_mask: BoolArray, study: CohortConfig, group: str, seed: list[int]
) -> FeatureSet:
    """Build a complete numeric feature matrix, averaged over multiple imputations.

    The predictors come from the model formula for the patient `group`, such as women. In order:

    1. Drop each predictor whose missing proportion exceeds the limit `config.most_missing`.
    2. Drop each patient whose proportion of missing predictors exceeds the same limit.
    3. Set missing binary ("flag") values to 0, and impute the other missing values.
    4. Dummy-code categorical predictors, after merging rare levels.
    """
    config = LearnersConfig.from_study(study)
    available = build_group_formula(study, group).variables
    candidates = [name for name in config.features or available if name in available]
    is_missing = cohort.patients[candidates].isna()
    names = [
        name for name in candidates if is_missing[name][training_mask].mean() <= config.most_missing
    ]
    row_mask = (
        is_missing[names].sum(axis=1) / max(len(names), 1) <= config.most_missing
    ).to_numpy()
    cohort = cohort.subset(row_mask)
    training_mask = training_mask[row_mask]

    predictors = {name: study.columns[name] for name in names}
    observed = cohort.patients[names].assign(
        **{
            name: cohort.patients[name].fillna(0)
            for name in names
            if predictors[name].type == "flag"
        }
    )
    # Drop the predictors that are constant in the training set.
    observed = observed.loc[
        :, [count_non_modal_values(observed[name][training_mask]) > 0 for name in names]
    ]

    predictor_by_indicator: dict[str, str] = {}

    def encode_features(imputed: pd.DataFrame) -> pd.DataFrame:
        """Convert one imputed dataset to numeric columns, dummy-coding categorical predictors.

        Each 0/1 column is also added to `predictor_by_indicator`.
        """
        columns = {}
        for name, values in imputed.items():
            title = predictors[name].title
            if not predictors[name].levels:
                columns[title] = values.astype(float)
                if predictors[name].type == "flag":
                    predictor_by_indicator[title] = name
                continue
            levels_by_label = _merge_rare_levels(
                observed[name][training_mask], min_proportion=config.rarest_level
            )
            for label, levels in levels_by_label.items():
                columns[f"{title}: {label}"] = values.isin(levels).astype(float)
                predictor_by_indicator[f"{title}: {label}"] = name
        return pd.DataFrame(columns, observed.index)

    encoded_tables = [
        encode_features(imputed)
        for imputed in _iter_imputations(observed, training_mask, np.random.default_rng(seed))
    ]
    table = sum(encoded_tables[1:], start=encoded_tables[0]) / len(encoded_tables)
    dropped_predictors = [study.columns[name].title for name in candidates if name not in names]
    return FeatureSet(
        table.loc[:, table[training_mask].std() > 0],
        row_mask,
        dropped_predictors,
        predictor_by_indicator,
    )


def _merge_rare_levels(values: pd.Series, min_proportion: float) -> dict[str, list[str]]:
    """Map each dummy variable's label to its levels, omitting the reference level.

    A level rarer than `min_proportion` is merged with the preceding level.
    """
    level_groups: list[list[str]] = []
    for level, proportion in values.value_counts(normalize=True, sort=False).items():
        if proportion >= min_proportion or not level_groups:
            level_groups.append([])
        level_groups[-1].append(level)
    return {" or ".join(levels): levels for levels in level_groups[1:]}


def _iter_imputations(
    observed: pd.DataFrame, training_mask: BoolArray, rng: np.random.Generator
) -> Iterator[pd.DataFrame]:
    """Yield datasets imputed by chained equations, fitted to training rows without the outcome."""
    if not observed.isna().any(axis=None):
        yield observed
        return
    # Use placeholder column names that are valid in a formula.
    renamed = observed.set_axis(
        [f"x{index}_" for index in range(observed.shape[1])], axis="columns"
    ).reset_index(drop=True)
    imputer = MiceImputer(
        renamed,
        parse_formula(" + ".join(renamed.columns)),
        use_outcome=False,
        training_mask=training_mask,
    )
    for _ in range(IMPUTATION_COUNT):
        imputed = imputer.run(ITERATION_COUNT, rng).fill_missing(renamed)
        yield imputed.set_axis(observed.columns, axis="columns").set_axis(observed.index)
