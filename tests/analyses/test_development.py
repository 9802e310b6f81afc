"""Model development: the data split, simplification, and recovery of the true risks."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chariot.analyses.families.registry import develop_equation
from chariot.analyses.simplification import simplify_model_spec
from chariot.cohort.patients import Cohort
from chariot.cohort.split import compute_cut_off, hash_patient_ids
from chariot.stats.formula.formula import parse_formula
from chariot.study.loading import load_study


@given(st.sets(st.text("0123456789abc", min_size=1, max_size=20), min_size=4), st.integers(0, 99))
def test_split_selects_configured_fraction_by_documented_hash(patids, seed):
    """Patients are assigned to the development set (here 70%) by a hash of their id.

    The hash is the first 13 hexadecimal digits of the MD5 of "seed:id".
    """
    hashed = hash_patient_ids(pd.Series(list(patids)), seed)
    expected = [
        int(hashlib.md5(f"{seed}:{patid}".encode()).hexdigest()[:13], 16) for patid in patids
    ]
    assert hashed.tolist() == expected
    assert np.sum(hashed <= compute_cut_off(hashed, 0.7)) == round(0.7 * len(patids))


@pytest.mark.parametrize(
    ("event_count", "non_event_count", "expected"),
    [
        pytest.param(9, 600_000, ["af"], id="under 10 events"),
        pytest.param(99, 600_000, ["af"], id="under 100 events"),
        pytest.param(100, 2_000, ["af", "age:af"], id="below the Riley size"),
        pytest.param(100, 600_000, ["af", "age:af", "age':af"], id="full model"),
    ],
)
def test_simplification_keeps_binary_terms_supported_by_event_count(
    event_count, non_event_count, expected
):
    """Interactions with af (atrial fibrillation) are dropped if the data are too sparse.

    - `age:af` needs at least 100 events among patients with af (`event_count`).
    - `age':af`, the nonlinear spline term, also needs Riley's minimum sample size.
    """
    row = np.arange(1000 + non_event_count)
    patients = pd.DataFrame(
        {"age": 20 + row % 60, "af": 1 * (row < event_count), "event": 1 * (row < 1000)}
    )
    spec = parse_formula("rcs(age, [25, 50, 75]) * af").build_model_spec(patients)
    simplified_spec, model_warnings = simplify_model_spec(
        spec, Cohort(patients, pd.DataFrame()), load_study()
    )
    assert [name for name in simplified_spec.column_names if "af" in name] == expected
    assert bool(model_warnings) == (len(expected) < 3)


def predict_ten_year_risk(equation, patients):
    """Return each patient's risk by 3,652 days under the Cox model `equation`."""
    return equation.predict_risk(patients, 3652)


def test_few_risks_differ_threefold_from_truth_at_default_size(create_pipeline):
    """In the default synthetic cohort, under 2% of predicted risks are out by a factor of 3."""
    pipeline = create_pipeline()
    ratios = []
    for group in pipeline.study.groups:
        fitted_group = pipeline.fit_group(group)
        truth = pipeline.read_truth(fitted_group)
        predicted = predict_ten_year_risk(fitted_group.fit_result.equation, truth)
        ratios.append(predicted / truth.risk_3652)  # the true risk at 3,652 days
    assert np.mean(np.abs(np.log(np.concatenate(ratios))) > np.log(3)) < 0.02


@pytest.mark.slow
def test_offsets_recover_untreated_risk_and_omitting_them_underestimates_it(create_pipeline):
    """Many patients start preventive drugs during follow-up (treatment drop-in).

    With the drugs' log hazard ratios as time-varying offsets, a Cox model recovers the true 10-year
    (3,652-day) untreated risk. Without the offsets, it underestimates that risk by at least 10%.
    """
    totals = np.zeros(3)  # summed risks: true, predicted with offsets, and predicted without
    for seed in range(1, 6):
        pipeline = create_pipeline(
            synthetic={"people": 1_000_000, "seed": seed, "drop_in": "strong"}
        )
        model = pipeline.study.model.model_copy(update={"effect_multiplier": 0})
        no_offset_study = pipeline.study.model_copy(update={"model": model})
        for group in pipeline.study.groups:
            fitted_group = pipeline.fit_group(group)
            no_offset_fit = develop_equation(
                fitted_group.read_imputed("development"), no_offset_study, group
            )
            patients = fitted_group.read_imputed("validation")[0].patients
            totals += [
                pipeline.read_truth(fitted_group).risk_3652[patients.index].sum(),
                *(
                    predict_ten_year_risk(fit.equation, patients).sum()
                    for fit in (fitted_group.fit_result, no_offset_fit)
                ),
            ]
    with_offsets, without_offsets = totals[1:] / totals[0]
    print(
        f"Predicted/true mean risk: {with_offsets:.4f} with offsets, {without_offsets:.4f} without"
    )
    assert with_offsets == pytest.approx(1, abs=0.02)
    assert without_offsets <= 0.9


@pytest.mark.parametrize(
    ("non_event_count", "column_count", "warning_count"),
    [pytest.param(1000, 1, 1, id="small cohort"), pytest.param(300_000, 3, 0, id="large cohort")],
)
def test_calendar_time_is_linear_below_riley_sample_size(
    non_event_count, column_count, warning_count
):
    """A 4-knot spline of calendar time (`caltime`) has 3 columns.

    If the cohort is below Riley's minimum sample size, it becomes 1 linear term, with a warning.
    Both cohorts have 300 events.
    """
    row = np.arange(300 + non_event_count)
    patients = pd.DataFrame({"caltime": row % 5000, "time": 100, "event": 1 * (row < 300)})
    spec = parse_formula("rcs(caltime, 4)").build_model_spec(patients)
    simplified_spec, model_warnings = simplify_model_spec(
        spec, Cohort(patients, pd.DataFrame()), load_study()
    )
    assert len(simplified_spec.columns) == column_count
    assert len(model_warnings) == warning_count
    assert all("calendar time is linear" in warning.text for warning in model_warnings)
