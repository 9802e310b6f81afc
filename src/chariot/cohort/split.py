"""Dividing patients between development and validation.

A random split is by a seeded hash of the identifier.
The hash is the first 13 hexadecimal digits of the MD5 of `<seed>:<patid>`, so any program can
repeat it, and a later extract of the same people divides the same way.
"""

from datetime import date
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from chariot.cohort.inputs.cohort_tables import normalize_column_name
from chariot.cohort.split_cut_off import round_cut_off
from chariot.errors import InputError
from chariot.stats.arrays import BoolArray, IntArray
from chariot.study.step_configs import DescriptionConfig

MAX_CLUSTER_COUNT = 200
MIN_MEAN_CLUSTER_SIZE = 10


class DataSplit(NamedTuple):
    """The assignment of patients to the development set."""

    is_development: BoolArray
    cut_off: int | None = None  # of a random split's hashes, rounded up for release


def list_split_columns(study: DescriptionConfig) -> list[str]:
    """Return the columns needed to split patients into development and validation sets.

    These are the patient id and any column of times or clusters named by the setting `split.by`.
    If that column is not in `study.columns`, it is stored in lower case with underscores.
    """
    by = study.split.by
    if not by:
        return ["patid"]
    return ["patid", by if by in study.columns else normalize_column_name(by)]


def split_patients(patients: pd.DataFrame, study: DescriptionConfig) -> DataSplit:
    """Assign patients to the development set by `split.design`.

    - "random" compares a hash of the patient id with a cut-off. The returned cut-off is rounded,
      because its exact value could identify patients.
    - "temporal" compares the column `split.by` with the time `split.cut`.
    - Every other design develops the model on all patients.
    """
    split = study.split
    if split.design == "random":
        id_hashes = hash_patient_ids(patients["patid"], split.seed)
        exact_cut_off = compute_cut_off(id_hashes, split.development)
        return DataSplit(id_hashes <= exact_cut_off, round_cut_off(exact_cut_off, len(id_hashes)))
    if split.design == "clusters":
        assign_clusters(patients, study)  # called only to validate the clusters
    if split.design != "temporal":
        return DataSplit(np.ones(len(patients), dtype=bool))
    is_development = _select_up_to_cut(
        _get_split_values(patients, study), split.cut, f"split.by: {split.by}"
    )
    if is_development.all() or not is_development.any():
        raise InputError(f"split.cut: every patient's {split.by} lies on one side of {split.cut}")
    return DataSplit(is_development)


def assign_clusters(patients: pd.DataFrame, study: DescriptionConfig) -> pd.Categorical:
    """Return each patient's cluster, such as their region, after checking the number of clusters.

    The setting `split.by` names the column of clusters.
    """
    cluster_labels = pd.Categorical(_get_split_values(patients, study)).remove_unused_categories()
    max_cluster_count = min(MAX_CLUSTER_COUNT, len(cluster_labels) / MIN_MEAN_CLUSTER_SIZE)
    if not 3 <= len(cluster_labels.categories) <= max_cluster_count:
        raise InputError(
            f"split.by: {study.split.by} needs from 3 to {MAX_CLUSTER_COUNT} levels, with an "
            f"average of {MIN_MEAN_CLUSTER_SIZE} patients or more in each"
        )
    # Convert the labels to text, so that 2.0 becomes "2".
    return cluster_labels.rename_categories(
        lambda level: f"{level:.15g}" if isinstance(level, float) else str(level)
    )


def _get_split_values(patients: pd.DataFrame, study: DescriptionConfig) -> pd.Series:
    """Return the times or clusters by which patients are split: the column named by `split.by`.

    It must exist and have no missing values.
    """
    *_, split_column = list_split_columns(study)
    if (values := patients.get(split_column)) is None:
        raise InputError(f"split.by: the patients have no column {study.split.by}")
    if values.hasnans:
        raise InputError(f"split.by: {study.split.by} must be known for every patient")
    return values


def _select_up_to_cut(values: pd.Series, cut: float | date | None, config_key: str) -> BoolArray:
    """Return the mask `values <= cut`, for numbers or ISO 8601 dates. Errors cite `config_key`."""
    is_cut_numeric = not isinstance(cut, date)
    if is_cut_numeric != pd.api.types.is_numeric_dtype(values) or values.dtype == "category":
        raise InputError(f"{config_key} and split.cut must both be numbers, or both be dates")
    if not isinstance(cut, date):
        return (values <= cut).to_numpy(bool)
    dates = pd.to_datetime(values.astype(str), format="ISO8601", errors="coerce")
    if dates.hasnans:
        raise InputError(f"{config_key} must contain ISO 8601 dates, written as 2010-12-31")
    return (dates.dt.date <= cut).to_numpy(bool)


def hash_patient_ids(patids: pd.Series, seed: int) -> IntArray:
    """Return the first 52 bits of the MD5 of `<seed>:<patid>` for each patient."""
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.register("patients", pa.table({"patid": pa.array(patids).cast(pa.string())}))
        # 13 hexadecimal digits are 52 bits.
        query = "SELECT ('0x' || left(md5(? || patid), 13))::BIGINT AS hash FROM patients"
        return connection.execute(query, [f"{seed}:"]).fetchnumpy()["hash"]


def compute_cut_off(id_hashes: IntArray, proportion: float) -> int:
    """Return the id hash at or below which `proportion` of the patients lie.

    Those patients form the development set. The result is the midpoint of two patients' hashes and
    could identify them, so pass it through `round_cut_off` before saving it.
    """
    development_count = round(proportion * len(id_hashes))
    if not 0 < development_count < len(id_hashes):
        raise InputError("there are too few patients to split into development and validation")
    last_index = development_count - 1
    partitioned_hashes = np.partition(id_hashes, [last_index, last_index + 1])
    return int(partitioned_hashes[last_index : last_index + 2].sum() // 2)
