"""The cut-off of a random split, in a form that may be released.

The exact cut-off is computed from two patients' hashes, so a search of all possible ids recovers
both. A released cut-off is rounded up to a whole percentage of the hash range. It still covers
every development patient, and reveals only that a bin of many patients is not empty.
"""

HASH_RANGE = 16**13
MIN_PATIENTS_PER_BIN = 20
BIN_WIDTHS_PERCENT = (1, 2, 5, 10, 20, 25, 50)
DEFAULT_BIN_WIDTH_PERCENT = 5  # for a stored model, which does not record its patient count


def round_cut_off(cut_off: int, patient_count: int) -> int:
    """Round up the id hash `cut_off` that splits the patients, so that it identifies no one.

    Patients whose hashed id is at most `cut_off` form the development set. The exact value comes
    from two patients' hashes, so could reveal their ids. The range of hashes is divided into the
    narrowest equal bins that are expected to contain `MIN_PATIENTS_PER_BIN` patients each, and the
    result is the next bin edge.
    """
    min_width_percent = 100 * MIN_PATIENTS_PER_BIN / patient_count
    width_percent = next((width for width in BIN_WIDTHS_PERCENT if width >= min_width_percent), 100)
    return _round_up_to_bin_edge(cut_off, width_percent)


def round_stored_cut_off(cut_off: int) -> int:
    """Round up a model file's id hash `cut_off`, whose exact value could identify two patients.

    Patients whose hashed id is at most `cut_off` formed the development set. A cut-off that is
    already a whole percentage of the range of hashes is returned unchanged.
    """
    is_rounded = cut_off == _round_up_to_bin_edge(cut_off, 1)
    return cut_off if is_rounded else _round_up_to_bin_edge(cut_off, DEFAULT_BIN_WIDTH_PERCENT)


def _round_up_to_bin_edge(cut_off: int, width_percent: int) -> int:
    """Round `cut_off` up to a multiple of `width_percent` percent of the hash range."""
    edges = (percent * HASH_RANGE // 100 for percent in range(0, 100, width_percent))
    return next((edge for edge in edges if edge >= cut_off), HASH_RANGE)
