"""Supported frame types and dtypes give identical results, and ambiguous input raises an error."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import chariot

FORMULA = "age + sbp + smoking"


@pytest.fixture(scope="module")
def patients():
    """Simulate 500 patients in a pandas frame with default dtypes. Times are in days."""
    rng = np.random.default_rng(3)
    row_count = 500
    age = rng.integers(40, 80, row_count)
    sbp = rng.normal(135, 15, row_count).round(1)
    event_time = rng.exponential(4000 / np.exp(0.05 * (age - 60)))
    censoring_time = rng.uniform(1, 6000, row_count)
    return pd.DataFrame(
        {
            "patid": range(row_count),
            "time": np.ceil(np.minimum(event_time, censoring_time)),
            "event": 1 * (event_time < censoring_time),
            "age": age,
            "sbp": sbp,
            "smoking": rng.choice(["never", "ex"], row_count),
        }
    )


FRAME_CONVERTERS = {
    "timedelta": lambda frame: frame.assign(time=pd.to_timedelta(frame.time, unit="D")),
    "python timedelta": lambda frame: frame.assign(
        time=pd.to_timedelta(frame.time, unit="D").astype(object)
    ),
    "rounding error": lambda frame: frame.assign(time=frame.time * (1 + 1e-13 * (frame.patid % 7))),
    "object dtype": lambda frame: frame.astype(object),
    "decimals": lambda frame: frame.assign(sbp=[Decimal(str(value)) for value in frame.sbp]),
    "nullable dtypes": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow duration": lambda frame: frame.assign(
        time=pd.to_timedelta(frame.time, unit="D").astype(pd.ArrowDtype(pa.duration("s")))
    ),
    "categorical timedelta": lambda frame: frame.assign(
        time=pd.to_timedelta(frame.time, unit="D").astype("category")
    ),
    "categorical event": lambda frame: frame.assign(event=pd.Categorical(frame.event, [1, 0])),
    "boolean event": lambda frame: frame.assign(event=frame.event == 1),
    "polars frame": pl.from_pandas,
    "arrow table": pa.table,
}


@pytest.mark.parametrize("converter_name", FRAME_CONVERTERS)
def test_results_are_invariant_to_frame_type_and_dtypes(patients, converter_name):
    expected = chariot.fit_cox(patients, FORMULA).risk(patients, 1826)
    converted = FRAME_CONVERTERS[converter_name](patients)
    risk = chariot.fit_cox(converted, FORMULA).risk(converted, pd.Timedelta(days=1826))
    assert_allclose(risk, expected, rtol=1e-9)
    concordance = chariot.concordance(converted["time"], converted["event"], risk)
    assert (
        concordance.estimate
        == chariot.concordance(patients.time, patients.event, expected).estimate
    )
    imputed = chariot.impute(converted, FORMULA, chains=1, iterations=1)[0]
    assert_allclose(imputed.sbp.astype(float), patients.sbp)


@pytest.mark.parametrize("convert_row", [pd.Series.copy, pd.Series.to_dict], ids=["series", "dict"])
def test_risk_accepts_one_patient_as_series_or_dict(patients, convert_row):
    fit = chariot.fit_cox(patients, FORMULA)
    patient = convert_row(patients.iloc[3])
    assert fit.risk(patient, 1826) == pytest.approx(fit.risk(patients, 1826)[3])


def test_times_differing_by_rounding_error_are_tied(patients):
    """Times that differ only by floating-point error give the same fit as exactly tied times."""
    # Coarsen the times to multiples of 0.1, which creates many ties.
    tied = patients.assign(time=(patients.time // 200 + 1) * 0.1)
    # In odd rows, compute the same times by repeatedly adding 0.1, which rounds differently.
    nearly_tied = tied.assign(
        time=[
            np.cumsum([0.1] * round(10 * time))[-1] if row % 2 else time
            for row, time in tied.time.items()
        ]
    )
    assert nearly_tied.time.nunique() > tied.time.nunique()
    fits = [chariot.fit_cox(frame, FORMULA) for frame in (tied, nearly_tied)]
    assert fits[0].log_likelihood == pytest.approx(fits[1].log_likelihood, rel=1e-12)


def create_dates(frame):
    """Return one date per row, starting in 2003."""
    return pd.Timestamp("2003-01-01") + pd.to_timedelta(frame.patid, unit="D")


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        pytest.param(
            lambda frame: frame.assign(event=frame.event + 1),
            "event == 2",
            id="event coded 1 and 2",
        ),
        pytest.param(
            lambda frame: frame.assign(time=frame.time + 37622),
            "shortest follow-up.*dates",
            id="time as spreadsheet date",
        ),
        pytest.param(
            lambda frame: frame.assign(time=frame.time + 3000),
            "no event.*1826",
            id="no event until after horizon",
        ),
        pytest.param(
            lambda frame: frame.assign(time=create_dates(frame)),
            r"^time \w+ dates",
            id="time as timestamp",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=create_dates(frame)),
            "sbp.*dates",
            id="predictor as timestamp",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=create_dates(frame).dt.date),
            "sbp.*dates",
            id="predictor as date",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=create_dates(frame).dt.strftime("%d/%m/%Y")),
            "sbp.*dates",
            id="predictor as date string",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=create_dates(frame).dt.to_period("Y")),
            "sbp.*dates",
            id="predictor as period",
        ),
        pytest.param(
            lambda frame: frame.assign(time=create_dates(frame).dt.to_period("Y")),
            r"^time \w+ dates",
            id="time as period",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=pd.to_timedelta(frame.age, unit="D")),
            "sbp.*durations",
            id="predictor as timedelta",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=frame.sbp.astype(str)),
            "sbp.*to_numeric",
            id="numeric strings",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp=frame.sbp.astype(object).mask(frame.patid < 9, "n/a")),
            "sbp.*to_numeric",
            id="numbers mixed with strings",
        ),
        pytest.param(
            lambda frame: frame.assign(sbp="P" + frame.patid.astype(str)),
            "sbp.*identifier",
            id="identifier as predictor",
        ),
        pytest.param(
            lambda frame: pd.concat([frame, frame.sbp], axis=1),
            "more than one.*sbp",
            id="duplicate column",
        ),
        pytest.param(lambda frame: frame.to_numpy(), "data frame.*ndarray", id="numpy array"),
    ],
)
def test_ambiguous_input_raises_without_exposing_patient_values(patients, corrupt_input, message):
    """Error messages must be short and must not quote patient data, such as the dates in 2003."""
    with pytest.raises(chariot.InputError, match=message) as error:
        chariot.fit_cox(corrupt_input(patients), FORMULA).risk(patients, 1826)
    assert len(str(error.value)) < 220
    assert "2003" not in str(error.value)


def test_arrow_dictionary_column_is_categorical(patients):
    """An Arrow dictionary column of three integers is a factor, so has two coefficients."""
    stage = pa.array(patients.age % 3).dictionary_encode()
    rows = patients.assign(stage=pd.arrays.ArrowExtensionArray(stage))
    expected = chariot.fit_cox(patients.assign(stage=stage.to_pandas()), "stage").coefficients
    assert len(expected) == 2
    pd.testing.assert_series_equal(chariot.fit_cox(rows, "stage").coefficients, expected)


def test_masked_values_are_missing(patients):
    """A masked entry in a NumPy array of risk scores (here age) counts as a missing value."""
    with pytest.raises(chariot.InputError, match=r"risk.*missing"):
        chariot.concordance(patients.time, patients.event, np.ma.masked_less(patients.age, 50))
