"""Compiled kernels for `DesignMatrix`, which reconstruct one tile (block of rows) at a time.

A row's *dense* entries are 1, its stored components, and products of two earlier entries (`left`
and `right`). Its *sparse* entries come from its indicator bits: bit b has the entries
`bit_indptr[b]:bit_indptr[b + 1]`, and each equals the dense entry indexed by `multiplier`.

Unsigned indices let numba omit the check for negative indices, which prevents vectorisation.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from chariot.stats.arrays import FloatArray, IntArray
from chariot.stats.exponential import exponentiate_in_place
from chariot.stats.jit import jit_fma, jit_simd

TILE_ROWS = 104  # fits in the CPU cache; a power of two would cause cache-set conflicts
MIN_BLAS_WIDTH = 16  # dense entries; BLAS is slower than plain loops for fewer


class DesignStorage(NamedTuple):
    """The compressed design matrix. The module docstring describes the fields."""

    components: FloatArray  # (components, patients): the dense entries after the constant 1
    bits: IntArray  # (patients, words), with 64 indicators per word
    left: IntArray
    right: IntArray
    bit_indptr: IntArray
    multiplier: IntArray
    centre: FloatArray  # subtracted from the dense entries, to keep sums of products accurate


class DesignTile(NamedTuple):
    """Up to `TILE_ROWS` reconstructed rows: a dense block, and sparse entries sorted by row."""

    dense: FloatArray  # (dense entries, rows), centred
    sparse_row: IntArray
    sparse_column: IntArray  # numbered after the dense entries
    sparse_value: FloatArray


@jit_simd
def _allocate_tile(storage: DesignStorage) -> DesignTile:
    """Allocate a tile: buffers for `TILE_ROWS` decompressed rows of the design matrix.

    Continuous columns go in a dense array. Columns that involve a 0/1 indicator are stored
    sparsely, as (row, column, value) triples.
    """
    # `multiplier` has one element per sparse column, and `centre` one per dense column.
    capacity = TILE_ROWS * len(storage.multiplier)
    dense = np.zeros((len(storage.centre), TILE_ROWS))
    return DesignTile(
        dense, np.empty(capacity, np.uint32), np.empty(capacity, np.uint32), np.empty(capacity)
    )


@jit_fma
def _load_tile(storage: DesignStorage, row_indices: IntArray, tile: DesignTile) -> int:
    """Decompress the design matrix rows `row_indices` into `tile`; return its sparse entry count.

    - Continuous columns and their interactions go in `tile.dense`, centred.
    - Each 0/1 indicator is stored as a bit. A set bit gives sparse (row, column, value) entries,
      for the indicator and its interactions.
    """
    components, bits, left, right, bit_indptr, multiplier, centre = storage
    dense, sparse_row, sparse_column, sparse_value = tile
    row_count = uint64(len(row_indices))
    stored_count = uint64(1 + len(components))  # dense column 0 is the constant 1
    dense_count = uint64(len(centre))
    start = uint64(row_indices[0])
    gap_count = 0
    for i in range(row_count):
        gap_count += uint64(row_indices[i]) != start + i
    if gap_count:  # non-contiguous rows: load row by row, so that the memory reads overlap
        for i in range(row_count):
            row = uint64(row_indices[i])
            for j in range(uint64(1), stored_count):
                dense[j, i] = components[j - uint64(1), row] - centre[j]
    else:
        for j in range(uint64(1), stored_count):
            mean = centre[j]
            for i in range(row_count):
                dense[j, i] = components[j - uint64(1), start + i] - mean
    for i in range(TILE_ROWS):
        dense[0, i] = 1
    # Each interaction of continuous columns is the product of two earlier, uncentred columns.
    for j in range(len(left)):
        product = stored_count + uint64(j)
        left_index = left[j]
        right_index = right[j]
        left_centre = centre[left_index]
        right_centre = centre[right_index]
        mean = centre[product]
        for i in range(TILE_ROWS):
            left_value = dense[left_index, i] + left_centre
            right_value = dense[right_index, i] + right_centre
            dense[product, i] = left_value * right_value - mean
    # A set bit gives one entry per sparse column of its indicator. The entry's value is that of the
    # dense column `multiplier[entry]`, by which the indicator is multiplied.
    sparse_count = uint64(0)
    for i in range(row_count if len(multiplier) else uint64(0)):
        for word in range(bits.shape[1]):
            remaining = bits[uint64(row_indices[i]), word]
            while remaining:
                bit = uint64(64 * word) + trailing_zeros(remaining)  # type: ignore[call-arg]
                remaining &= remaining - uint64(1)  # clear the lowest set bit
                for entry in range(uint64(bit_indptr[bit]), uint64(bit_indptr[bit + uint64(1)])):
                    sparse_row[sparse_count] = i
                    sparse_column[sparse_count] = dense_count + entry
                    sparse_value[sparse_count] = (
                        dense[multiplier[entry], i] + centre[multiplier[entry]]
                    )
                    sparse_count += uint64(1)
    return int(np.int64(sparse_count))


@jit_fma
def _multiply_tile(
    tile: DesignTile, sparse_count: int, coefficients: FloatArray, out: FloatArray
) -> None:
    """Write `coefficients` @ X' to `out`, where X is the block of design matrix rows in `tile`.

    X has a dense part and `sparse_count` (row, column, value) entries. Unlike a BLAS product, this
    gives bitwise identical results for identical rows.
    """
    dense, sparse_row, sparse_column, sparse_value = tile
    unrolled_count = len(dense) // 4 * 4  # unrolled by 4, to reduce stores to `out`
    for k in range(len(out)):
        for i in range(TILE_ROWS):
            out[k, i] = 0
        for j in range(0, unrolled_count, 4):
            a = coefficients[k, j]
            b = coefficients[k, j + 1]
            c = coefficients[k, j + 2]
            d = coefficients[k, j + 3]
            for i in range(TILE_ROWS):
                partial_sum = out[k, i] + a * dense[j, i] + b * dense[j + 1, i]
                out[k, i] = partial_sum + c * dense[j + 2, i] + d * dense[j + 3, i]
        for j in range(unrolled_count, len(dense)):
            a = coefficients[k, j]
            for i in range(TILE_ROWS):
                out[k, i] += a * dense[j, i]
    if len(out) == 1:  # avoids the overhead of an inner loop of length 1
        for s in range(sparse_count):
            out[0, sparse_row[s]] += sparse_value[s] * coefficients[0, sparse_column[s]]
        return
    for s in range(sparse_count):
        i = sparse_row[s]
        j = sparse_column[s]
        x = sparse_value[s]
        for k in range(uint64(len(out))):
            out[k, i] += x * coefficients[k, j]


@jit_simd
def multiply_rows(
    storage: DesignStorage,
    coefficients: FloatArray,
    row_indices: IntArray,
    start: int,
    out: FloatArray,
) -> None:
    """Write the linear predictors `coefficients` @ X[row_indices]' to `out`, from column `start`.

    X is the compressed design matrix in `storage`, decompressed one tile (block of rows) at a time.
    """
    tile = _allocate_tile(storage)
    products = np.empty((len(out), TILE_ROWS))
    for begin in range(0, len(row_indices), TILE_ROWS):
        tile_rows = row_indices[begin : begin + TILE_ROWS]
        sparse_count = _load_tile(storage, tile_rows, tile)
        _multiply_tile(tile, sparse_count, coefficients, products)
        for k in range(len(out)):
            for i in range(len(tile_rows)):
                out[k, uint64(start + begin + i)] = products[k, i]


@jit_simd
def compute_weighted_sums(
    storage: DesignStorage, row_indices: IntArray, weights: FloatArray
) -> FloatArray:
    """Return X'w over `row_indices`: the sum of each design matrix column, weighted by `weights`.

    X is decompressed from `storage` one tile (block of rows) at a time, into a dense array of
    continuous columns and sparse (row, column, value) entries for columns with an indicator.
    """
    tile = _allocate_tile(storage)
    weight = np.empty(TILE_ROWS)
    dense, sparse_row, sparse_column, sparse_value = tile
    # `multiplier` has one element per sparse column.
    result = np.zeros(len(dense) + len(storage.multiplier))
    for begin in range(0, len(row_indices), TILE_ROWS):
        tile_rows = row_indices[begin : begin + TILE_ROWS]
        for i in range(len(tile_rows)):
            weight[i] = weights[uint64(tile_rows[i])]
        sparse_count = _load_tile(storage, tile_rows, tile)
        for s in range(sparse_count):
            result[sparse_column[s]] += sparse_value[s] * weight[sparse_row[s]]
        for j in range(len(dense)):
            total = 0.0
            for i in range(len(tile_rows)):
                total += weight[i] * dense[j, i]
            result[j] += total
    return result


@jit_simd
def add_cross_products(
    storage: DesignStorage,
    row_indices: IntArray,
    weights: FloatArray,
    block: FloatArray,
    lower: FloatArray,
) -> None:
    """Add the contribution of `row_indices` to `lower`, the lower triangle of X'WX.

    X is decompressed from `storage` one tile (block of rows) at a time, into dense continuous
    columns and sparse indicator columns.

    The dense columns times √`weights` are written to `block`. If there are at least
    `MIN_BLAS_WIDTH` of them, their products with each other are omitted from `lower`. The caller
    must then add `block @ block.T`, which BLAS computes faster.
    """
    tile = _allocate_tile(storage)
    sqrt_weights = np.empty(TILE_ROWS)
    row = np.empty(len(storage.centre))
    dense, sparse_row, sparse_column, sparse_value = tile
    for begin in range(0, len(row_indices), TILE_ROWS):
        tile_rows = row_indices[begin : begin + TILE_ROWS]
        sparse_count = _load_tile(storage, tile_rows, tile)
        row_count = len(tile_rows)
        row_start = 0
        for i in range(row_count):
            sqrt_weights[i] = np.sqrt(weights[uint64(tile_rows[i])])
        for j in range(len(dense)):
            for i in range(row_count):
                block[j, uint64(begin + i)] = dense[j, i] = sqrt_weights[i] * dense[j, i]
            for k in range(j + 1 if len(dense) < MIN_BLAS_WIDTH else 0):
                total = 0.0
                for i in range(row_count):
                    total += dense[j, i] * dense[k, i]
                lower[j, k] += total
        # Multiply each sparse entry by its row's dense columns and its row's earlier sparse
        # entries.
        for s in range(sparse_count):
            if s == 0 or sparse_row[s] != sparse_row[s - 1]:
                row_start = s
                for j in range(len(row)):
                    row[j] = dense[j, sparse_row[s]]
            sparse_value[s] *= sqrt_weights[sparse_row[s]]
            column = sparse_column[s]
            weighted_value = sparse_value[s]
            for j in range(len(row)):
                lower[column, j] += weighted_value * row[j]
            for t in range(uint64(row_start), uint64(s + 1)):
                lower[column, sparse_column[t]] += weighted_value * sparse_value[t]


@jit_simd
def add_grouped_sums(
    storage: DesignStorage,
    row_indices: IntArray,
    weights: FloatArray,
    indptr: IntArray,
    group_indices: IntArray,
    group_weights: FloatArray,
    out: FloatArray,
) -> None:
    """Add G'WX to `out`: weighted sums of design matrix rows by group, such as by event time.

    - G is the CSR matrix (`group_weights`, `group_indices`, `indptr`). It has a row for each of
      `row_indices`, and a column for each group.
    - W is the diagonal matrix of `weights`.
    - X is decompressed from `storage` one tile at a time, into dense columns and sparse entries.
    """
    tile = _allocate_tile(storage)
    dense, sparse_row, sparse_column, sparse_value = tile
    for begin in range(0, len(row_indices), TILE_ROWS):
        tile_rows = row_indices[begin : begin + TILE_ROWS]
        sparse_count = _load_tile(storage, tile_rows, tile)
        sparse_stop = 0
        for i in range(len(tile_rows)):
            # Row i has the sparse entries `sparse_start:sparse_stop`.
            sparse_start = sparse_stop
            while sparse_stop < sparse_count and sparse_row[uint64(sparse_stop)] == i:
                sparse_stop += 1
            position = uint64(begin + i)
            for k in range(uint64(indptr[position]), uint64(indptr[position + uint64(1)])):
                group = uint64(group_indices[k])
                weight = weights[uint64(tile_rows[i])] * group_weights[k]
                for j in range(len(dense)):
                    out[group, j] += weight * dense[j, i]
                for s in range(uint64(sparse_start), uint64(sparse_stop)):
                    out[group, sparse_column[s]] += weight * sparse_value[s]


@jit_simd
def copy_rows(
    storage: DesignStorage,
    component_indices: IntArray,
    bitmask: IntArray,
    targets: IntArray,
    sources: IntArray,
) -> None:
    """Copy one variable from rows `sources` to rows `targets` of the compressed design matrix.

    `component_indices` selects the variable's continuous basis functions. `bitmask` selects its 0/1
    indicators, which are packed into 64-bit words.
    """
    components = storage.components
    bits = storage.bits
    for j in component_indices:
        for i in range(len(targets)):
            components[j, uint64(targets[i])] = components[j, uint64(sources[i])]
    for word in np.flatnonzero(bitmask):
        mask = bitmask[word]
        for i in range(len(targets)):
            target = uint64(targets[i])
            source = uint64(sources[i])
            bits[target, word] = (bits[target, word] & ~mask) | (bits[source, word] & mask)


@jit_simd
def count_sparse_entries(storage: DesignStorage, row_indices: IntArray) -> IntArray:
    """Return, for each column, the number of `row_indices` in which its 0/1 indicator is 1.

    Columns with an indicator are stored sparsely. The dense columns come first, and get 0.
    """
    tile = _allocate_tile(storage)
    # `centre` has one element per dense column, and `multiplier` one per sparse column.
    counts = np.zeros(len(storage.centre) + len(storage.multiplier), np.int64)
    for begin in range(0, len(row_indices), TILE_ROWS):
        sparse_count = _load_tile(storage, row_indices[begin : begin + TILE_ROWS], tile)
        for s in range(sparse_count):
            counts[tile.sparse_column[s]] += 1
    return counts


@jit_simd
def evaluate_multinomial(
    storage: DesignStorage,
    coefficients: FloatArray,
    row_indices: IntArray,
    levels: IntArray,
    weights: FloatArray,
) -> tuple[float, FloatArray]:
    """Return a weighted multinomial logit log-likelihood and its gradient.

    `levels` are the outcome codes of `row_indices`; the last level is the reference. The design
    matrix is decompressed from `storage` one tile (block of rows) at a time.
    """
    tile = _allocate_tile(storage)
    logit_count = len(coefficients)
    dense, sparse_row, sparse_column, sparse_value = tile
    # To avoid allocation, `odds` is reused for the log odds, the odds and the weighted residuals.
    odds = np.zeros((logit_count + 1, TILE_ROWS))
    max_logit = np.empty(TILE_ROWS)
    total = np.empty(TILE_ROWS)
    log_likelihood = 0.0
    gradient = np.zeros_like(coefficients)
    for begin in range(0, len(row_indices), TILE_ROWS):
        chunk = slice(begin, begin + TILE_ROWS)
        level = levels[chunk]
        weight = weights[chunk]
        sparse_count = _load_tile(storage, row_indices[chunk], tile)
        _multiply_tile(tile, sparse_count, coefficients, odds[:logit_count])
        odds[logit_count] = 0
        max_logit[:] = 0
        total[:] = 0
        # Subtract each row's largest log odds, so that exp() cannot overflow.
        for k in range(logit_count):
            for i in range(TILE_ROWS):
                max_logit[i] = max(max_logit[i], odds[k, i])
        for k in range(logit_count + 1):
            for i in range(TILE_ROWS):
                odds[k, i] -= max_logit[i]
        for i in range(len(level)):
            log_likelihood += weight[i] * odds[uint64(level[i]), i]
        exponentiate_in_place(odds.ravel())
        for k in range(logit_count + 1):
            for i in range(TILE_ROWS):
                total[i] += odds[k, i]
        for i in range(len(level)):
            log_likelihood -= weight[i] * np.log(total[i])
        # The residual is weight × (observed − probability). `total` becomes the factor that turns
        # odds into −weight × probability, and is 0 for the unused rows of the last tile.
        for i in range(TILE_ROWS):
            total[i] = -weight[i] / total[i] if i < len(level) else 0
        for k in range(logit_count):
            for i in range(TILE_ROWS):
                odds[k, i] *= total[i]
        for i in range(len(level)):
            odds[uint64(level[i]), i] += weight[i]
        gradient[:, : len(dense)] += odds[:logit_count] @ dense.T
        for s in range(sparse_count):
            row = sparse_row[s]
            column = sparse_column[s]
            x = sparse_value[s]
            for k in range(uint64(logit_count)):
                gradient[k, column] += x * odds[k, row]
    return log_likelihood, gradient
