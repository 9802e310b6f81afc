"""Reproducibility, configuration and file output of the synthetic data generator."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from chariot.errors import InputError
from chariot.files import SYNTHETIC_MARKER
from chariot.synthetic import tables as tables_module
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.keyed_random import KeyedRandom
from chariot.synthetic.prescriptions import PrescriptionCourses
from chariot.synthetic.tables import simulate_tables, write_tables

STUDY_END_DAY = 5538  # days from the default study start (2005-01-01) to its end (2020-03-01)


def read_file_contents(directory):
    """Return the bytes of every file under `directory`, keyed by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("write", [write_tables, write_delivery])
def test_files_do_not_depend_on_threads(make_config, tmp_path, monkeypatch, write):
    """One and three threads write identical files, with 1,000 people split into chunks of 300."""
    monkeypatch.setattr(tables_module, "ROW_GROUP_SIZE", 300)
    config = make_config(people=1000, delivery={"people_per_set": 300})
    for thread_count in (1, 3):
        write(config, tmp_path / str(thread_count), thread_count)
    # The file that marks the data as synthetic shows that the output is not empty.
    assert SYNTHETIC_MARKER in read_file_contents(tmp_path / "1")
    assert read_file_contents(tmp_path / "1") == read_file_contents(tmp_path / "3")


def test_chunked_files_match_in_memory_tables(make_config, tmp_path, monkeypatch):
    tables = simulate_tables(make_config(people=1000))
    monkeypatch.setattr(tables_module, "ROW_GROUP_SIZE", 333)
    write_tables(make_config(people=1000), tmp_path)
    for name, table in vars(tables).items():
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / f"{name}.parquet"), table)


def test_every_anomaly_alters_the_delivery(make_config, tmp_path):
    """Turning on any one deliberate data anomaly ("trap") changes the raw CPRD files written."""
    disabled_anomalies = dict.fromkeys(make_config().delivery.traps.model_dump(), False)
    digests = {}
    for anomaly in [None, *disabled_anomalies]:  # None is the control, with every anomaly off
        anomalies = disabled_anomalies | {anomaly: True} if anomaly else disabled_anomalies
        config = make_config(people=1000, hazard_multiplier=5, delivery={"traps": anomalies})
        write_delivery(config, tmp_path / "delivery")
        # The marker file lists the configuration, so it always differs and is left out of the hash.
        contents = read_file_contents(tmp_path / "delivery")
        contents.pop(SYNTHETIC_MARKER, None)
        digests[anomaly] = hash(frozenset(contents.items()))
    assert [anomaly for anomaly in disabled_anomalies if digests[anomaly] == digests[None]] == []


def test_later_study_end_preserves_existing_patients(make_config):
    """Extending the study and adding people leaves the first 3,000 patients' history unchanged."""
    before = simulate_tables(make_config(people=3000, hazard_multiplier=5))
    after = simulate_tables(make_config(people=4000, hazard_multiplier=5, study_end="2024-01-01"))
    old = before.patients
    new = after.patients.head(3000)
    baseline_columns = [name for name in old if not name.startswith(("time", "event"))]
    pd.testing.assert_frame_equal(old[baseline_columns], new[baseline_columns])
    # `caltime` is the day of entry, and STUDY_END_DAY is the original end of the study.
    has_exited = (old.event > 0) | (old.caltime + old.time < STUDY_END_DAY)
    pd.testing.assert_frame_equal(
        old.loc[has_exited, ["time", "event"]], new.loc[has_exited, ["time", "event"]]
    )
    # Many patients were censored at the original end, and now have longer follow-up.
    assert (new.time > old.time).sum() > 500
    # The inner join keeps every original treatment change, so none was lost or altered.
    assert len(before.changes.merge(after.changes)) == len(before.changes)


@pytest.mark.parametrize("people", [1, 11])
def test_raw_files_are_written_for_a_batch_of_one_person(make_config, tmp_path, people):
    """With 10 people per batch of raw CPRD files, 1 or 11 people leave one in the last batch.

    The cohort's ids are a strict subset of those written, which also include ineligible patients.
    """
    for layout in (2021, 2024):  # the year of CPRD's file format; the second overwrites the first
        delivery = {"layout": layout, "people_per_set": 10, "packaging": "text"}
        write_delivery(make_config(people=people, delivery=delivery), tmp_path / "delivery")
    patient_files = (tmp_path / "delivery").rglob("*_Patient_*")
    written_patids = {
        patid for path in patient_files for patid in pd.read_table(path, dtype=str).patid
    }
    assert set(simulate_tables(make_config(people=people)).patients.patid) < written_patids


def test_config_accepts_preset_names_and_numeric_strings(make_config):
    """`drop_in` multiplies the rate of starting treatment, and "strong" is a name for 4."""
    assert make_config(drop_in="strong") == make_config(drop_in="4")
    assert make_config(delivery={"layout": "2024"}).delivery.layout == 2024
    with pytest.raises(InputError, match=r"synthetic\.drop_in: .*none, usual, strong"):
        make_config(drop_in="high")


@pytest.mark.parametrize("write", [write_tables, write_delivery])
def test_generator_rejects_directory_with_unrelated_files(make_config, tmp_path, write):
    (tmp_path / "licensed.txt").write_text("kept")
    with pytest.raises(InputError, match="did not write"):
        write(make_config(people=10), tmp_path)
    assert read_file_contents(tmp_path) == {"licensed.txt": b"kept"}


@given(
    seed=st.integers(0, 2**64),
    people=st.integers(1, 150),
    drop_in=st.floats(0, 100),
    missingness=st.floats(0, 10),
    hazard_multiplier=st.floats(0.01, 100),
    other_deaths=st.floats(0, 100),
    unmeasured=st.floats(0, 2),
    outcomes=st.sampled_from(["total_effects", "intervention_layer"]),
)
def test_any_valid_config_gives_consistent_tables(make_config, **overrides):
    """Ids, ages, follow-up times and true risks stay valid under any generator settings."""
    tables = simulate_tables(make_config(**overrides))
    patients = tables.patients
    truth = tables.truth
    assert patients.patid.is_unique and len(patients) == overrides["people"]
    assert patients.age.between(17.99, 86).all()  # 18 years is rounded down to whole days
    # `caltime` is the day of entry.
    assert (patients.caltime + patients.time <= STUDY_END_DAY).all()
    # Follow-up ends at the earliest of the times given by the three data sources.
    sources = patients[["time_primary_care", "time_hospital", "time_death_record"]]
    assert (patients.time >= 1).all() and (patients.time == sources.min(axis=1)).all()
    # The 5-year (1826-day) risk cannot exceed the 10-year risk.
    assert ((truth.risk_1826 > 0) & (truth.risk_1826 <= truth.risk_3652)).all()
    assert (truth.risk_3652 <= 1).all()
    assert not tables.changes.duplicated(["patid", "day", "exposure"]).any()


@given(st.integers(-400, 400), st.integers(0, 900), st.integers(1, 180), st.integers(-500, 1500))
def test_prescription_count_matches_enumerated_days(first_day, duration_days, interval_days, day):
    """The computed number of prescriptions ("issues") in a 183-day window equals a direct count."""
    # A course has a prescription every `interval_days`, and another on its last day.
    issue_days = {
        *range(first_day, first_day + duration_days, interval_days),
        first_day + duration_days,
    }
    course = PrescriptionCourses(
        person_indices=np.array([0]),
        first_day=np.array([first_day]),
        last_day=np.array([first_day + duration_days]),
        interval_days=np.array([interval_days]),
    )
    assert course.count_issues(start_day=day - 182, end_day=day, person_count=1) == sum(
        day - 182 <= issue <= day for issue in issue_days
    )


def test_random_streams_are_uniform_and_uncorrelated():
    """A draw is a hash of a seed, person, stream name ("a" or "b") and optional counter.

    Changing any one of these gives independent draws. `fold_in` sets the counter.
    """
    person_ids = np.arange(100_000)
    rng = KeyedRandom.from_seed(1, "person", person_ids)
    streams = [
        rng.uniform("a"),
        rng.uniform("b"),
        rng.fold_in(np.zeros_like(person_ids)).uniform("a"),
        rng.fold_in(np.ones_like(person_ids)).uniform("a"),
        KeyedRandom.from_seed(2, "person", person_ids).uniform("a"),
        KeyedRandom.from_seed(1, "person", person_ids + 1).uniform("a"),
    ]
    assert min(kstest(stream, "uniform").pvalue for stream in streams) > 0.001
    # The limit is about four standard errors of a correlation: 4 / √100,000.
    assert abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 0.0125
