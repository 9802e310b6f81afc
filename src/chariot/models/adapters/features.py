"""Conversion between a foreign model's features and the predictors of a validation study.

Validation recodes predictors, to check and impute them. Each `Feature` restores the values that
the model was trained on.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from chariot.errors import InputError, raise_if_errors
from chariot.names import normalize_header
from chariot.study import RESERVED_COLUMNS
from chariot.study.cohort import SEX, DataConfig, Predictor

# An integer column with at most this many values is categorical, so is never filled with a mean.
MAX_CODE_COUNT = 10
# The suffix of an indicator column, as in stage_II (pandas), stage=II (scikit-survival) and
# stage[T.II] (formulaic).
INDICATOR_SUFFIX = re.compile(r"[_=](.+)|\[(?:T\.)?(.+)\]")
OUTCOME_COLUMNS = ("patid", "time", "event")


@dataclass(frozen=True)
class Feature:
    """One input column of a foreign model, and the predictor from which it is computed."""

    name: str
    predictor: Predictor
    # The feature's value at each level of a discrete predictor; None to use the predictor as it is.
    values_by_level: Mapping[Any, Any] | None = None
    dtype: Any = None

    def extract_values(self, data: pd.DataFrame) -> pd.Series:
        """Return the feature's column, from `data` that are coded as `predictor` declares."""
        values = data[self.predictor.name]
        if self.values_by_level is None:
            return values
        return values.astype(object).map(self.values_by_level).astype(self.dtype)


def format_level(value: Any) -> str:
    """Return a value as a level's name. Codes that pandas stores as floats lose their ".0"."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()


def match_features(
    names: Sequence[str], patients: pd.DataFrame, data: DataConfig, declared: Sequence[Predictor]
) -> tuple[list[Feature], pd.DataFrame]:
    """Match the feature `names` to columns of `patients`, or to indicators of their levels.

    Returns the features, and `patients` with the matched columns recoded for validation. A column's
    type is inferred from its values, unless `declared` lists it as a numeric predictor.
    """
    if outcome_names := [name for name in names if name in OUTCOME_COLUMNS]:
        raise InputError(
            f"model: it uses {', '.join(outcome_names)} as a feature, which is the patient's id "
            "or outcome; refit it without that column"
        )
    # `data.columns` maps each standard column name to its header in `patients`.
    columns = patients.rename(columns={header: name for name, header in data.columns.items()})
    # Each value is (source column, level). The level is None unless the feature is an indicator.
    sources = {name: _find_source_column(name, columns) for name in names}
    if missing_names := [name for name, (source, _) in sources.items() if source is None]:
        raise InputError(
            f"patients: the model needs the column {', '.join(missing_names)}; add it, or map it "
            "in data.columns"
        )
    column_features = {}
    for source in dict.fromkeys(source for source, _ in sources.values() if source):
        values = columns[source]
        is_missing_code = values.map(format_level).isin(data.get_missing_codes(source))
        feature, coded_values = _encode_column(values.mask(is_missing_code), declared)
        column_features[source] = feature
        name = feature.predictor.name
        patients = patients.assign(**{data.columns.get(name, name): coded_values})
    features = [
        _build_indicator(name, column_features[source], level) if level else column_features[name]
        for name, (source, level) in sources.items()
        if source
    ]
    raise_if_errors(_list_indicator_errors(features, column_features, names))
    # An indicator that is 0 at every observed level may really be a missing column.
    for feature, (column_name, level) in zip(features, sources.values(), strict=True):
        if level and not any((feature.values_by_level or {}).values()):
            _require_declared_level(feature.name, level, columns[column_name])
    return features, patients


def _find_source_column(name: str, columns: pd.DataFrame) -> tuple[str | None, str | None]:
    """Return the column from which the feature `name` comes, and its level if it is an indicator.

    The feature stage_II is the column of that name, or else the level II of the column stage.
    """
    if name in columns:
        return name, None
    # Longer names are tried first, so that stage_t_II matches stage_t rather than stage.
    for column in sorted(map(str, columns), key=len, reverse=True):
        match = name.startswith(column) and INDICATOR_SUFFIX.fullmatch(name.removeprefix(column))
        if match and _is_discrete(columns[column]):
            return column, match[1] or match[2]  # the level in stage_II, or in stage[T.II]
    return None, None


def _require_declared_level(feature_name: str, level: str, values: pd.Series) -> None:
    """Raise `InputError` unless `values` is categorical and has `level` among its categories.

    `feature_name` looks like an indicator of `level`, but no patient has that level. It may instead
    name a missing column: smoking_years is not the level "years" of the column smoking.
    """
    if values.dtype != "category" or level not in map(format_level, values.cat.categories):
        raise InputError(
            f"patients: the model needs the column {feature_name}; add it. If it is the level "
            f"{level} of {values.name}, which no patient has, add it as a column of zeros"
        )


def _is_discrete(values: pd.Series) -> bool:
    """Return whether `values` are text, categories, booleans or a few integer codes."""
    if not pd.api.types.is_numeric_dtype(values):
        return True
    distinct_values = values.dropna().unique().astype(float)
    return len(distinct_values) <= MAX_CODE_COUNT and bool((distinct_values % 1 == 0).all())


def _encode_column(values: pd.Series, declared: Sequence[Predictor]) -> tuple[Feature, pd.Series]:
    """Return a `Feature` for the column `values`, and the column recoded for validation.

    Validation needs the levels of a categorical column as strings. The `Feature` converts them
    back to the original values, which the model expects. `declared` has the predictors that the
    user specified. Only the numeric ones override the type inferred from `values`.
    """
    name = str(values.name)
    distinct_values = values.dropna().drop_duplicates().tolist()
    values_by_level = {format_level(value): value for value in sorted(distinct_values, key=str)}
    if not distinct_values:
        raise InputError(f"patients: the model needs {name}, which is missing for every patient")
    numeric_predictors = {entry.name: entry for entry in declared if entry.type == "number"}
    predictor = numeric_predictors.get(name)
    if name == SEX.name and set(values_by_level) <= set(SEX.levels):
        predictor = SEX
    predictor = predictor or _infer_predictor(values, values_by_level)
    if predictor.type == "number":
        return Feature(name, predictor), values
    if predictor.type == "flag":
        # A column of booleans with missing values has the type object.
        dtype = bool if values.dtype == object else values.dtype
        return Feature(name, predictor, {0: 0, 1: 1}, dtype), values
    levels = values.astype(object).map(format_level, na_action="ignore")
    return Feature(name, predictor, values_by_level, values.dtype), levels.astype("category")


def _infer_predictor(values: pd.Series, values_by_level: Mapping[str, Any]) -> Predictor:
    """Declare the column `values` as a continuous, binary or categorical predictor."""
    label = str(values.name)
    # The pipeline requires a fixed coding for columns with reserved names. The model may use a
    # different coding, so such a feature gets a separate name.
    name = f"{label}_feature" if normalize_header(label) in RESERVED_COLUMNS else label
    if not _is_discrete(values):
        return Predictor(name=name, label=label, type="number")
    if values.dtype != "category" and set(values_by_level.values()) <= {0, 1}:
        return Predictor(name=name, label=label, type="flag")
    return Predictor(name=name, label=label, type="category", levels=tuple(values_by_level))


def _build_indicator(name: str, column: Feature, level: str) -> Feature:
    """Return the feature `name`, which is 1 where `column` has `level` and otherwise 0."""
    # A feature name may write the level "1" as "1.0" or "True", and "0" as "0.0" or "False".
    spellings = {level, level.removesuffix(".0"), {"True": "1", "False": "0"}.get(level)}
    indicators = {key: int(str(key) in spellings) for key in column.values_by_level or ()}
    return replace(column, name=name, values_by_level=indicators, dtype=int)


def _list_indicator_errors(
    features: Sequence[Feature], column_features: Mapping[str, Feature], names: Sequence[str]
) -> list[str]:
    """Return an error for each column whose levels do not match the model's indicator features.

    `features` are the model's inputs, and `names` are their names. `column_features` maps each
    source column to the feature that reproduces it. A column with indicators is an error if:

    - the model also uses the column itself;
    - no indicator matches any of its levels; or
    - several levels have no indicator, so all would silently be treated as the reference level.
    """
    errors = []
    for source, column in column_features.items():
        indicators = [
            feature
            for feature in features
            if feature.predictor == column.predictor and feature.name != source
        ]
        matched_count = sum(any((entry.values_by_level or {}).values()) for entry in indicators)
        unmatched_count = len(column.values_by_level or ()) - matched_count
        if indicators and (source in names or not matched_count or unmatched_count > 1):
            errors.append(
                f"patients: the levels of {source} do not match the model's features "
                f"{', '.join(entry.name for entry in indicators)}; recode {source}, or add those "
                "columns"
            )
    return errors
