"""Detection of level sets that contain the same patients, such as stage IV and metastasis."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from chariot.analyses import schemas
from chariot.analyses.descriptive_statistics import get_missing_label
from chariot.cohort.prepared import PreparedCohort
from chariot.stats.arrays import BoolArray, IntArray
from chariot.study import StudyConfig
from chariot.validation.performance import encode_subgroups, list_subgroup_levels

VariableLevels = list[tuple[str, str]]  # (variable heading, level) pairs


class Classification(NamedTuple):
    """A partition of the patients by a discrete variable or by a subgroup definition."""

    variable: str  # the heading in `characteristics`
    levels: Sequence[str]  # the last level labels missing values
    codes: IntArray  # each patient's index in `levels`, or -1 if missing

    def select_levels(self, mask: BoolArray) -> VariableLevels:
        """Return (variable, level) for each of this variable's levels selected by `mask`."""
        return [(self.variable, level) for level in compress(self.levels, mask)]


class LevelNesting:
    """Finds sets of levels, of two variables, that contain the same patients in one cohort."""

    def __init__(self, prepared: PreparedCohort, study: StudyConfig) -> None:
        self._prepared = prepared
        self._study = study
        self._identities: dict[str, list[tuple[VariableLevels, VariableLevels]]] = {}

    def list_identities(self, variable: str) -> list[tuple[VariableLevels, VariableLevels]]:
        """Return the pairs of sets of levels that contain exactly the same patients.

        The first set has levels of `variable`, and the second of another variable or grouping:
        stage IV and metastasis, for example. One set's patient count would reveal the other's.
        """
        if variable not in self._identities:
            self._identities[variable] = [
                identity
                for left in self._classifications
                for right in self._classifications
                if left.variable == variable and right is not left
                for identity in _find_identities(left, right)
            ]
        return self._identities[variable]

    @cached_property
    def _classifications(self) -> list[Classification]:
        """The ways to classify the patients: by each discrete variable, and by subgroup.

        A subgroup definition is included only if it differs from its variable (`by`), because it
        divides a continuous variable (`cuts`) or merges levels (`join`).
        """
        study = self._study
        subgroups = self._study.validation.subgroups
        discrete_columns = [
            name for name, column in study.columns.items() if column.type != "number"
        ]
        patients = self._prepared.read_columns(
            [*discrete_columns, *(subgroup.by for subgroup in subgroups)]
        )

        def build_classification(
            name: str, levels: Sequence[str], codes: IntArray
        ) -> Classification:
            """Classify patients by column `name`. `codes` are their indices in `levels`."""
            column = study.columns[name]
            return Classification(
                column.title_with_unit, [*levels, get_missing_label(column)], codes
            )

        classifications = []
        for name in patients.columns.intersection(discrete_columns):
            levels = study.columns[name].levels
            # A binary variable has no named levels, and is coded 0 or 1.
            codes = pd.Categorical(patients[name], levels or [0, 1]).codes
            classifications.append(
                build_classification(name, levels or (schemas.NO, schemas.YES), codes)
            )
        if all(subgroup.by in patients for subgroup in subgroups):
            classifications += [
                build_classification(subgroup.by, list_subgroup_levels(subgroup, study), codes)
                for subgroup, codes in zip(
                    subgroups, encode_subgroups(patients, study), strict=True
                )
                if subgroup.cuts or subgroup.join
            ]
        return classifications


def _find_identities(
    left: Classification, right: Classification
) -> Iterator[tuple[VariableLevels, VariableLevels]]:
    """Yield the pairs of level sets of `left` and `right` that contain the same patients.

    They are the connected components of the bipartite graph that links two levels if they share a
    patient. A single component is the whole cohort, and is not yielded.
    """
    shape = len(left.levels), len(right.levels)
    # Each patient's cell in the cross-tabulation. A missing code (-1) wraps to the last level.
    cells = np.ravel_multi_index((left.codes, right.codes), shape, mode="wrap")
    counts = csr_array(np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape))
    adjacency_matrix = block_array([[None, counts], [counts.T, None]])
    _, components = connected_components(adjacency_matrix)
    left_components, right_components = np.split(components, [shape[0]])
    if len(shared_components := np.intersect1d(left_components, right_components)) > 1:
        for component in shared_components:
            yield (
                left.select_levels(left_components == component),
                right.select_levels(right_components == component),
            )
