"""An implicit design matrix X, stored as its basis components.

A typical row's 162 columns are products of a dozen continuous values and a few indicators, so only
those are stored: about 110 bytes instead of 1,300. The class provides the matrix operations that
Cox regression and imputation need.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial, reduce
from math import ceil, prod
from operator import iadd

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.coercion import require_columns
from chariot.stats.formula import design_kernels as kernels
from chariot.stats.formula.model_spec import Basis, DesignColumn, ModelSpec
from chariot.stats.linear_algebra import BLOCK_ROWS
from chariot.stats.parallel import limit_blas_threads, map_row_chunks

CHUNK_ROWS = 65_536
MAX_PARTIAL_SUM_ELEMENTS = 2**26  # of all parallel chunks together


class DesignMatrix:
    """A compressed design matrix X. Continuous columns are centred at `column_centres`."""

    def __init__(self, spec: ModelSpec, frame: pd.DataFrame | Mapping[str, FloatArray]) -> None:
        """Evaluate `spec` on a data frame, or on an unvalidated mapping of finite arrays.

        Only continuous basis functions and 0/1 indicators are stored; interactions are recomputed
        on use. The internal column order is the constant, then the continuous (dense) columns, then
        the (sparse) columns that involve an indicator.
        """
        self.spec = spec
        if isinstance(frame, pd.DataFrame):
            require_columns(frame, spec.variables, "the model")
            self.row_count = len(frame)
            values = [basis.to_validated_array(frame) for basis in spec.bases]
        else:
            values = [frame[basis.variable] for basis in spec.bases]
            self.row_count = len(values[0])
        self._layout = _StorageLayout(spec, values)
        self._storage = self._layout.allocate_storage(self.row_count)
        map_row_chunks(partial(self._fill_storage, values), self.row_count, len(values))
        # Centring only limits rounding error, so the means of about 1,000 rows are enough.
        sample = self._storage.components[:, :: self.row_count // 1000 + 1]
        self._storage.centre[1:] = self._layout.compute_dense_means(sample)[1:]
        sparse_count = len(self._storage.multiplier)
        self._internal_column_count = len(self._storage.centre) + sparse_count
        # The internal index of each design column.
        self._internal_indices = self._layout.internal_indices
        # each column's first indicator component, or None
        self.indicators = self._layout.indicators
        self._all_rows = np.arange(self.row_count)
        self._internal_indices_with_constant = np.append(0, self._internal_indices)
        self._is_storage_ordered = np.array_equal(
            self._internal_indices, np.arange(1, self._internal_column_count)
        )
        self.column_centres = np.append(self._storage.centre, np.zeros(sparse_count))[
            self._internal_indices
        ]

    @classmethod
    def from_columns(cls, **columns: FloatArray) -> DesignMatrix:
        """Build a design matrix with one linear term per keyword argument."""
        return cls(
            ModelSpec.from_main_effects(*(Basis(variable=name) for name in columns)), columns
        )

    @classmethod
    def from_matrix(cls, x: FloatArray) -> DesignMatrix:
        """Build a design matrix from the 2-D array `x`, with columns named x0, x1 and so on."""
        frame = pd.DataFrame(x).add_prefix("x")
        return cls(ModelSpec.from_main_effects(*(Basis(variable=name) for name in frame)), frame)

    def compute_linear_predictor(
        self, coefficients: FloatArray, rows: IntArray | None = None
    ) -> FloatArray:
        """Return the centred linear predictor Xβ, for `rows` or by default for all rows."""
        row_indices = self._all_rows if rows is None else rows
        # Reuse the multinomial product, with one coefficient vector and an intercept of 0.
        return self.compute_log_odds(np.append(0, coefficients)[:, None], row_indices)[0]

    def compute_log_odds(self, coefficients: FloatArray, rows: IntArray) -> FloatArray:
        """Return multinomial log odds, ([1 X] @ coefficients)', of shape (levels − 1, rows)."""
        internal_coefficients = self._to_storage_order(coefficients)
        result = np.empty((coefficients.shape[1], len(rows)))
        self._map_chunks(
            rows,
            lambda chunk: kernels.multiply_rows(
                self._storage, internal_coefficients, rows[chunk], chunk.start, result
            ),
        )
        return result

    def compute_weighted_sums(self, weights: FloatArray) -> FloatArray:
        """Return X'w, the sum of each column weighted by `weights`."""
        rows = self._find_nonzero_rows(weights)
        partial_sums = self._map_chunks(
            rows, lambda chunk: kernels.compute_weighted_sums(self._storage, rows[chunk], weights)
        )
        # Add the partial sums, and convert from the internal column order to that of the design.
        return reduce(iadd, partial_sums)[self._internal_indices]

    @limit_blas_threads()
    def compute_cross_products(
        self, weights: FloatArray, rows: IntArray | None = None
    ) -> FloatArray:
        """Return [1 X]' W [1 X] over `rows` (by default all), for non-negative `weights` W."""
        # `centre` has one element per continuous (dense) column, including the constant.
        dense_count = len(self._storage.centre)
        row_indices = self._find_nonzero_rows(weights) if rows is None else rows

        def process_chunk(chunk: slice) -> FloatArray:
            """Return the lower triangle of X'WX over one slice of the rows.

            With many continuous (dense) columns, the kernel leaves their products to BLAS.
            """
            lower = np.zeros((self._internal_column_count,) * 2)
            block = np.empty((dense_count, BLOCK_ROWS))
            for start in range(chunk.start, chunk.stop, BLOCK_ROWS):
                block_rows = row_indices[start : min(start + BLOCK_ROWS, chunk.stop)]
                kernels.add_cross_products(self._storage, block_rows, weights, block, lower)
                if dense_count >= kernels.MIN_BLAS_WIDTH:
                    lower[:dense_count, :dense_count] += (
                        block[:, : len(block_rows)] @ block[:, : len(block_rows)].T
                    )
            return lower

        lower = reduce(iadd, self._map_chunks(row_indices, process_chunk))
        # Mirror the lower triangle, and convert from the internal column order to that of the
        # design.
        return lower[self._lower_triangle_indices]

    def compute_grouped_sums(
        self, group_weights: csr_array, weights: FloatArray, rows: IntArray | slice = slice(None)
    ) -> FloatArray:
        """Return G'WX: weighted column sums by group (such as event time), with a row per group.

        G is `group_weights`, the weight of each of `rows` in each group. W is the diagonal matrix
        of `weights`.
        """
        row_indices = self._all_rows[rows] if isinstance(rows, slice) else rows.astype(np.int64)
        group_count = group_weights.shape[1]
        shape = (group_count, self._internal_column_count)

        def process_chunk(chunk: slice) -> FloatArray:
            """Return weighted column sums by group (such as event time) for a slice of the rows."""
            sums = np.zeros(shape)
            indptr = group_weights.indptr[chunk.start :]
            csr_parts = (indptr, group_weights.indices, group_weights.data)
            kernels.add_grouped_sums(self._storage, row_indices[chunk], weights, *csr_parts, sums)
            return sums

        # Each parallel chunk allocates its own `sums`, which is worthwhile only for large groups.
        # Allow (mean group size / 40) chunks, or at least two if the mean group size exceeds 2.
        useful_chunks = max(
            group_weights.nnz // (40 * group_count + 1),
            2 if group_weights.nnz > 2 * group_count else 0,
        )
        max_chunks = min(useful_chunks, MAX_PARTIAL_SUM_ELEMENTS // max(prod(shape), 1))
        sums = reduce(iadd, self._map_chunks(row_indices, process_chunk, max_chunks))
        # Drop the constant column, and convert from the internal column order to that of the
        # design.
        return (
            sums[:, 1:] if self._is_storage_ordered else sums.take(self._internal_indices, axis=1)
        )

    def count_indicators(self, rows: IntArray) -> IntArray:
        """Count, for each design column, the `rows` in which its 0/1 indicator factor is 1.

        For an interaction this is its first indicator. A column with no indicator gets 0.
        """
        return kernels.count_sparse_entries(self._storage, rows)[self._internal_indices]

    @limit_blas_threads()
    def evaluate_multinomial(
        self, coefficients: FloatArray, rows: IntArray, levels: IntArray, weights: FloatArray
    ) -> tuple[float, FloatArray]:
        """Return the weighted multinomial logit log-likelihood of `levels`, and its gradient.

        `levels` are the outcome codes of `rows`, and the last level is the reference.
        `coefficients` has shape (1 + columns, levels − 1), with the intercepts in row 0.
        """
        internal_coefficients = self._to_storage_order(coefficients)

        def process_chunk(chunk: slice) -> tuple[float, FloatArray]:
            """Return the multinomial log-likelihood and its gradient for one slice of the rows."""
            return kernels.evaluate_multinomial(
                self._storage, internal_coefficients, rows[chunk], levels[chunk], weights[chunk]
            )

        log_likelihoods, gradients = zip(*self._map_chunks(rows, process_chunk), strict=True)
        # Convert the gradient from the internal column order to that of `coefficients`.
        return sum(log_likelihoods), reduce(iadd, gradients).T[self._internal_indices_with_constant]

    def copy_values(self, variable: str, targets: IntArray, sources: IntArray) -> None:
        """Copy `variable` from the rows `sources` to the rows `targets`, in place."""
        if variable in self._locations:  # otherwise no design column uses it
            kernels.copy_rows(self._storage, *self._locations[variable], targets, sources)

    def assign_values(self, basis: Basis, rows: IntArray, values: FloatArray) -> None:
        """Set the numeric variable or expression of `basis` to `values` in `rows`, in place."""
        components = self._storage.components[:, rows]
        bits = self._storage.bits[rows] & ~self._layout.build_bitmask(basis.components)
        self._layout.store_basis(basis, values, components, bits)
        self._storage.components[:, rows] = components
        self._storage.bits[rows] = bits

    def reorder_rows(self, order: IntArray) -> None:
        """Permute the rows by `order`, in place."""

        def process_chunk(start: int, stop: int) -> None:
            """Permute the rows of the stored continuous columns numbered `start:stop`."""
            for component in self._storage.components[start:stop]:
                component[:] = component.take(order)

        map_row_chunks(process_chunk, len(self._storage.components), self.row_count)
        # `bits` has the 0/1 indicator columns, packed into integers.
        self._storage.bits[:] = self._storage.bits.take(order, axis=0)

    def _map_chunks[Result](
        self, rows: IntArray, function: Callable[[slice], Result], max_chunks: int = 16
    ) -> list[Result]:
        """Call `function` in parallel on slices of `rows`, and return the results in order."""
        # The number of continuous columns, from which the workload is estimated.
        width = len(self._storage.centre)
        return map_row_chunks(
            lambda start, stop: function(slice(start, stop)), len(rows), width, max_chunks
        )

    def _find_nonzero_rows(self, weights: FloatArray) -> IntArray:
        """Return the indices of the rows whose weight is not 0."""
        return self._all_rows if weights.all() else np.flatnonzero(weights != 0)

    def _to_storage_order(self, coefficients: FloatArray) -> FloatArray:
        """Reorder `coefficients` to match the internally stored columns, and transpose them.

        `coefficients` has one row per design column, after the intercept, and one column per linear
        predictor. An internal column that is not a design column gets 0.
        """
        internal_coefficients = np.zeros((coefficients.shape[1], self._internal_column_count))
        internal_coefficients[:, self._internal_indices_with_constant] = coefficients.T
        return internal_coefficients

    @cached_property
    def _locations(self) -> dict[str, tuple[IntArray, IntArray]]:
        """Each variable's stored continuous basis functions and indicator bitmask, by name."""
        return {name: self._layout.locate_variable(name) for name in self.spec.variables}

    @cached_property
    def _lower_triangle_indices(self) -> tuple[IntArray, IntArray]:
        """Indices that turn a lower triangle of cross-products into the full matrix [1 X]'W[1 X].

        The triangle is in the internal column order, and the result is in design column order.
        """
        indices = self._internal_indices_with_constant
        return np.maximum.outer(indices, indices), np.minimum.outer(indices, indices)

    def _fill_storage(self, values: list[np.ndarray], start: int, stop: int) -> None:
        """Evaluate and store every variable's basis functions for rows `start:stop`, in chunks.

        `values` has one array per variable, of numbers or level codes.
        """
        for chunk_start in range(start, stop, CHUNK_ROWS):
            rows = slice(chunk_start, min(chunk_start + CHUNK_ROWS, stop))
            for basis, basis_values in zip(self.spec.bases, values, strict=True):
                self._layout.store_basis(
                    basis,
                    basis_values[rows],
                    self._storage.components[:, rows],
                    self._storage.bits[rows],
                )


class _StorageLayout:
    """The mapping from design columns to stored floats, indicator bits and their products."""

    def __init__(self, spec: ModelSpec, values: list[np.ndarray]) -> None:
        """Plan the compressed storage of the columns of `spec`, given each variable's values.

        A design column is a product of components (basis functions). It is mapped to an internal
        column of one of two kinds:

        - Dense: a product of numeric components. The empty product is the constant 1.
        - Sparse: a 0/1 indicator, stored as a bit, times the dense column given by `_multiplier`.

        The dense columns are numbered first, and then the sparse columns, grouped by indicator.
        """
        self._spec = spec
        indicators = {
            component
            for basis, basis_values in zip(spec.bases, values, strict=True)
            if basis.levels or _is_binary(basis, basis_values)
            for component in basis.components
        }
        split_columns = [_split_indicator(column, indicators) for column in spec.columns]
        self.indicators = [indicator for indicator, _ in split_columns]
        numeric_components = dict.fromkeys(
            component for _, factors in split_columns for component in factors
        )
        self._numeric_index = {
            component: index for index, component in enumerate(numeric_components)
        }
        self._dense_index: dict[DesignColumn, int] = {(): 0} | {
            (component,): index + 1 for component, index in self._numeric_index.items()
        }
        self._products: list[tuple[int, int]] = []
        multipliers_by_indicator: dict[str, list[int]] = defaultdict(list)
        for indicator, factors in split_columns:
            dense_index = self._register_dense_column(factors)
            if indicator:
                multipliers_by_indicator[indicator].append(dense_index)
        self._bit_index = {
            component: index for index, component in enumerate(multipliers_by_indicator)
        }
        self._word_count = ceil(len(multipliers_by_indicator) / 64)
        self._bit_indptr = np.cumsum([0, *map(len, multipliers_by_indicator.values())])
        self._multiplier = [
            index for indices in multipliers_by_indicator.values() for index in indices
        ]
        internal_indices = []
        for indicator, factors in split_columns:
            dense_index = self._dense_index[factors]
            if indicator:
                first_index = len(self._dense_index) + self._bit_indptr[self._bit_index[indicator]]
                internal_indices.append(
                    first_index + multipliers_by_indicator[indicator].index(dense_index)
                )
            else:
                internal_indices.append(dense_index)
        self.internal_indices = np.array(internal_indices, dtype=int)

    def _register_dense_column(self, components: DesignColumn) -> int:
        """Return the index of the internal column that is the product of the factors `components`.

        A new product is added as (product of all but the last factor) × (last factor), recursively.
        """
        if components not in self._dense_index:
            self._products.append(
                (self._register_dense_column(components[:-1]), self._dense_index[components[-1:]])
            )
            self._dense_index[components] = len(self._dense_index)
        return self._dense_index[components]

    def allocate_storage(self, row_count: int) -> kernels.DesignStorage:
        """Allocate the compressed design matrix for `row_count` rows, without filling it.

        It has a float per continuous basis function and a bit per indicator. `left` and `right`
        index the two factors of each product of continuous columns.
        """
        left, right = np.array(self._products, dtype=np.uint64).reshape(-1, 2).T
        return kernels.DesignStorage(
            components=np.empty((len(self._numeric_index), row_count)),
            bits=np.zeros((row_count, self._word_count), dtype=np.uint64),
            left=left.copy(),
            right=right.copy(),
            bit_indptr=self._bit_indptr,
            multiplier=np.array(self._multiplier, dtype=np.uint64),
            centre=np.zeros(len(self._dense_index)),
        )

    def compute_dense_means(self, components: FloatArray) -> FloatArray:
        """Return the means of the constant 1, the continuous columns and their interactions.

        `components` has the continuous basis functions, with shape (functions, rows).
        """
        columns = [np.ones(components.shape[1]), *components]
        for left, right in self._products:
            columns.append(columns[left] * columns[right])
        return np.sum(columns, axis=1) / max(components.shape[1], 1)

    def store_basis(
        self, basis: Basis, values: np.ndarray, components: FloatArray, bits: IntArray
    ) -> None:
        """Evaluate one variable's basis functions at `values`, and store them in compressed form.

        Continuous functions go in `components`, and 0/1 indicators are packed into `bits`. An
        indicator that multiplies another indicator in an interaction is also stored as a float.
        """
        if basis.levels:  # categorical: `values` are level codes
            level_masks = np.array([self.build_bitmask([name]) for name in basis.components])
            bits |= level_masks[values]
            for code, component in enumerate(basis.components):
                if component in self._numeric_index:
                    components[self._numeric_index[component]] = values == code
            return
        for component, component_values in zip(
            basis.components, basis.evaluate_numeric(values), strict=True
        ):
            if component in self._numeric_index:
                components[self._numeric_index[component]] = component_values
            if component in self._bit_index:
                bits[np.flatnonzero(component_values == 1)] |= self.build_bitmask([component])

    def locate_variable(self, variable: str) -> tuple[IntArray, IntArray]:
        """Return where `variable` is stored in the compressed design matrix.

        The results are the indices of its continuous basis functions, and the bitmask of its 0/1
        indicators.
        """
        components = [
            component
            for component, basis in self._spec.basis_by_component.items()
            if variable in basis.inputs
        ]
        numeric_indices = [
            self._numeric_index[component]
            for component in components
            if component in self._numeric_index
        ]
        return np.array(numeric_indices, dtype=np.uint64), self.build_bitmask(components)

    def build_bitmask(self, components: list[str]) -> IntArray:
        """Return 64-bit words with a bit set for each 0/1 indicator named in `components`."""
        words = [0] * self._word_count
        for component in self._bit_index.keys() & components:
            word, bit = divmod(self._bit_index[component], 64)
            words[word] |= 1 << bit
        return np.array(words, dtype=np.uint64)


def _is_binary(basis: Basis, values: np.ndarray) -> bool:
    """Return whether the variable is untransformed and has only the values 0 and 1.

    The first 100 rows are tested first, which rejects most continuous variables quickly.
    """
    if basis.knots or basis.powers:
        return False
    return all(((x == 0) | (x == 1)).all() for x in (values[:100], values))


def _split_indicator(column: DesignColumn, indicators: set[str]) -> tuple[str | None, DesignColumn]:
    """Split a design column's factors into its first 0/1 indicator, or None, and all the others."""
    indicator = next((component for component in column if component in indicators), None)
    return indicator, tuple(component for component in column if component != indicator)


class ModelInputs:
    """Patients' predictor values, for prediction by many fits that share their terms.

    Such fits come from multiple imputations or bootstrap samples.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        # Two are kept: the design matrices of the outcome and of the competing event.
        self.get_design = lru_cache(maxsize=2)(partial(DesignMatrix, frame=frame))

    def compute_linear_predictor(self, spec: ModelSpec, coefficients: FloatArray) -> FloatArray:
        """Return the uncentred linear predictor Xβ."""
        design = self.get_design(spec)
        # The design matrix is stored centred, so the centres' contribution is added back.
        return design.compute_linear_predictor(coefficients) + design.column_centres @ coefficients
