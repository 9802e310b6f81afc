"""The risk bands of a reclassification table have a boundary at the decision threshold."""

import numpy as np
import pytest

from chariot.targets.uncertainty.risks import tabulate_reclassification


@pytest.mark.parametrize(
    ("threshold", "band_below", "band_above"),
    [
        (0.1, "9 to 10%", "10 to 11%"),
        (0.075, "6.5 to 7.5%", "7.5 to 8.5%"),
        (0.005, "0 to 0.5%", "0.5 to 1.5%"),
    ],
)
def test_no_band_spans_the_threshold(threshold, band_below, band_above):
    """Under model A, one patient is just below the threshold and two are just above it.

    Model B adds one percentage point, so only the first patient crosses. `origin` is the risk band
    under model A.
    """
    risks = threshold + np.array([-0.002, 0.002, 0.003])
    table = tabulate_reclassification({"A": risks, "B": risks + 0.01}, threshold)
    counts = table.set_index("origin").loc[[band_below, band_above], ["patients", "crossing"]]
    assert counts.to_numpy().tolist() == [[1, 1], [2, 0]]
