"""Log hazard ratio offsets from changes in treatment and smoking during follow-up."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.cohort.baseline_evidence import compute_baseline_evidence
from chariot.cohort.patients import Cohort

# Log hazard ratios. Powers of ten show which effects were summed to give an offset.
EFFECTS = {"statin": 1, "antihypertensive": 10, "starts_smoking": 100, "stops_smoking": 1000}


def compute_offset_intervals(time, records, smoking="never", from_day=0):
    """Split one patient's follow-up at treatment changes; return each (stop day, offset).

    `records` are (day, exposure, status) tuples, and follow-up ends on day `time`. The offset is
    the log hazard ratio relative to `from_day`, and stop days are counted from `from_day`.
    """
    changes = pd.DataFrame(sorted(records), columns=["day", "exposure", "status"]).assign(row=0)
    patients = pd.DataFrame({"time": [time], "event": 1, "smoking": smoking})
    treatment = Cohort(patients, changes).build_treatment_follow_up(EFFECTS, from_day)
    return list(zip(treatment.follow_up.stop, treatment.follow_up.offset, strict=True))


def build_statin_records(*days):
    """Return statin records on `days`, alternating between on and off."""
    return [(day, "statin", ["on", "off"][index % 2]) for index, day in enumerate(days)]


def test_change_on_event_day_has_no_effect():
    """A statin started on the last day leaves one interval: (stop day 400, offset 0)."""
    assert compute_offset_intervals(400, build_statin_records(400)) == [(400, 0)]


def test_offsets_are_relative_to_baseline_status():
    """A patient on a statin at baseline has offset 0 while on it, and −1 while off it.

    The statin's log hazard ratio is set to 1. The records alternate between on and off, starting
    with on. Each expected interval of follow-up is (its last day, its offset).
    """
    assert compute_offset_intervals(600, build_statin_records(0, 260, 261, 441)) == [
        (260, 0),
        (261, -1),
        (441, 0),
        (600, -1),
    ]


def test_offsets_from_visit_are_relative_to_status_at_visit():
    """The patient takes both drugs at the visit on day 365, and later stops each.

    The statin (log hazard ratio 1) stops 76 days after the visit, and the antihypertensive (log
    hazard ratio 10) after 180 days. Each interval is (its last day since the visit, its offset).
    """
    records = [
        *build_statin_records(0, 260, 261, 441),  # on, off, on, off
        (365, "antihypertensive", "on"),
        (545, "antihypertensive", "off"),
    ]
    assert compute_offset_intervals(600, records, from_day=365) == [(76, 0), (180, -1), (235, -11)]


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        pytest.param("never", [(500, 0), (800, 100)], id="never-smoker starts"),
        pytest.param("ex", [(500, 0), (800, -1000)], id="ex-smoker resumes"),
        pytest.param("current", [(200, 0), (500, 1000), (800, 0)], id="smoker stops and resumes"),
        pytest.param(None, [(500, 0), (800, 100)], id="unknown: the first record is the baseline"),
    ],
)
def test_smoking_offsets_depend_on_baseline_status(baseline, expected):
    """Offsets are log hazard ratios: 100 for starting to smoke, and 1000 for stopping.

    - Resuming reverses the effect of stopping, so its offset is -1000.
    - A record of "never" after any smoking is recoded as "ex".
    - Each expected interval of follow-up is (its last day, its offset).
    """
    records = [(200, "smoking", "never"), (500, "smoking", "current")]
    assert compute_offset_intervals(800, records, baseline) == expected


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 12), st.sampled_from(["statin", "antihypertensive"])),
        st.sampled_from(["on", "off"]),
    ),
    st.integers(0, 5),
)
def test_interval_offsets_match_daily_status(records, from_day):
    """On each of 10 days, the offset is the drugs' total effect minus that on `from_day`."""

    def compute_effect(day):
        """Sum the effects of the drugs whose latest record up to `day` is `on`."""
        statuses = {
            drug: status
            for (record_day, drug), status in sorted(records.items())
            if record_day <= day
        }
        return sum(EFFECTS[drug] for drug, status in statuses.items() if status == "on")

    rows = [(*key, status) for key, status in records.items()]
    stops, offsets = zip(*compute_offset_intervals(10, rows, from_day=from_day), strict=True)
    daily_offsets = np.repeat(offsets, np.diff(stops, prepend=0))
    assert daily_offsets.tolist() == [
        compute_effect(day) - compute_effect(from_day) for day in range(from_day, 10)
    ]
    assert all(np.diff(offsets))  # adjacent intervals with equal offsets are merged


def test_baseline_level_spellings_are_normalized_per_patient():
    """All four patients smoke from day 500; the final offset depends on the baseline level.

    The test log hazard ratios are 100 for starting to smoke and 1000 for stopping. An ex-smoker who
    resumes reverses the effect of stopping, and so gets -1000.
    """
    patients = pd.DataFrame({"time": 800, "event": 1, "smoking": ["Never", "Former", "pipe", None]})
    changes = pd.DataFrame(
        {"row": range(4), "day": 500, "exposure": "smoking", "status": "current"}
    )
    follow_up = Cohort(patients, changes).build_treatment_follow_up(EFFECTS).follow_up
    # "Former" means ex. An unrecognised or missing baseline is taken from the first record, which
    # says "current", so those two patients have no change.
    assert follow_up.last_offset.tolist() == [100, -1000, 0, 0]


def test_baseline_evidence_uses_level_names_of_column():
    """The third patient's baseline smoking is missing, but a day-0 record says "ex".

    The likelihood used in imputation is 1 for that level, under the column's spelling "Ex".
    """
    smoking = pd.Categorical(["Never", "Current", None], ["Never", "Ex", "Current"])
    patients = pd.DataFrame({"time": 800, "event": 1, "smoking": smoking})
    changes = pd.DataFrame({"row": [2], "day": 0, "exposure": "smoking", "status": "ex"})
    evidence = compute_baseline_evidence(Cohort(patients, changes), use_follow_up=True)["smoking"]
    assert evidence.iloc[0].to_dict() == {"Never": 0, "Ex": 1, "Current": 0}
