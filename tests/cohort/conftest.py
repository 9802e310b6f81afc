"""Fixtures for the tests of reading and validating cohort tables."""

import numpy as np
import pandas as pd
import pytest

from chariot.cohort.inputs.preparation import validate_cohort
from chariot.errors import raise_if_errors
from chariot.study.loading import load_study


@pytest.fixture
def expected_cohort():
    """Return the 60-patient cohort that fixtures/write_fixtures.R also writes, in id order."""
    index = np.arange(1, 61)
    return pd.DataFrame(
        {
            "patid": index,
            "time": 7 * (20 + index * 37 % 500),
            "event": 1 * (index % 3 == 0),
            "sbp": 110 + index * 7 % 50,
            "diabetes": 1 * (index % 4 == 0),
        }
    )


@pytest.fixture
def read_cohort():
    """Return a function that validates a patients table and returns it sorted by patient id.

    The predictors sbp and diabetes are declared by default. The function's `predictors` argument
    adds or replaces declarations, and its other keywords are the study's `data` settings.
    """

    def read_patients(table, predictors=(), **data):
        declarations = {"sbp": {"type": "number"}, "diabetes": {"type": "flag"}} | dict(predictors)
        study = load_study(
            {
                "data": {"patients": "unused.csv", **data},
                "predictors": [{"name": name, **fields} for name, fields in declarations.items()],
                "model": {"formula": "sbp + diabetes"},
            }
        )
        tables = (table, None, None)  # patients; no treatment changes; no visits
        errors, groups = validate_cohort(tables, study, sample_only=True)
        raise_if_errors(errors)
        # "all" is the unstratified cohort. Ids are padded so that "2" sorts before "10".
        return groups["all"].patients.sort_values(
            "patid", key=lambda ids: ids.str.zfill(20), ignore_index=True
        )

    return read_patients
