"""A model released (published) under disclosure control gives the original risk, or none."""

import numpy as np
import pandas as pd
import pytest
from small_cohorts import develop_model, read_released_table, simulate_cohort

import chariot
from chariot.disclosure.model import restrict_model
from chariot.disclosure.rare_levels import RareLevels

RARE_SITE = "Royal Yacht"


def build_released_model(results):
    """Return the model in `results` after disclosure control, with no level names to redact."""
    return restrict_model(results.model, results.study, RareLevels({}))


@pytest.fixture(scope="module")
def patients():
    """Return 900 patients, with some ages missing. One patient, with an event, is at RARE_SITE."""
    patients = simulate_cohort(900)
    site = np.random.default_rng(1).choice(["north", "south"], len(patients)).astype(object)
    site[patients.index[patients.event == 1][-1]] = RARE_SITE
    patients.loc[20:60, "age"] = np.nan
    return patients.assign(site=site)


@pytest.fixture(scope="module")
def results(patients):
    """Develop a model in which stage I, carriers and one site each have under 10 events."""
    return develop_model(patients, "age * stage + carrier + site", imputation={"chains": 3})


@pytest.fixture(scope="module")
def release_directory(results, tmp_path_factory):
    """Export `results` for publication, with disclosure control, and return the directory."""
    return results.release(tmp_path_factory.mktemp("release")).parent


def select_sparse_rows(people):
    """Return a mask of the `people` in a predictor level with under 10 development events."""
    return (people.stage == "I") | (people.carrier == 1) | (people.site == RARE_SITE)


def test_released_model_gives_exact_risk_and_interval_or_a_note(
    patients, results, release_directory
):
    """Compare predictions before (`exact`) and after (`released`) disclosure control.

    - Predictor levels with under 10 events (`is_sparse`) get no risk. Other risks are unchanged.
    - Each predictor's level with the next fewest events gets no confidence interval. Its width
      would reveal that level's event count, and subtraction would then give the sparse level's.
    """
    people = patients.dropna()
    exact, released = (
        chariot.predict(model, people, years=5, interval=True, notes=True)
        for model in (results.model, release_directory / "model.json")
    )
    is_sparse = select_sparse_rows(people)
    assert (released.risk.isna() == is_sparse).all()
    assert (released.notes.str.contains("too few events") == is_sparse).all()
    assert released.risk[~is_sparse].to_numpy() == pytest.approx(exact.risk[~is_sparse], rel=1e-9)
    is_interval_withheld = released.notes.str.contains("withholds the interval")
    # Of the three stages and the three sites, these are the middle ones by number of events.
    middle_site = patients[patients.event == 1].site.value_counts().index[1]
    assert (is_interval_withheld == ((people.stage == "II") | (people.site == middle_site))).all()
    has_interval = ~is_sparse & ~is_interval_withheld
    for limit in ("risk_lower", "risk_upper"):
        assert (released[limit].notna() == has_interval).all()
        assert released[limit][has_interval].to_numpy() == pytest.approx(
            exact[limit][has_interval], rel=2e-3
        )


def test_the_level_with_most_events_becomes_the_reference(release_directory):
    """The reference, stage I, has too few events to publish, so stage III replaces it.

    Only stage II then has coefficients. The published model file also omits the event counts by
    level (`support`).
    """
    equation = chariot.load_model(release_directory / "model.json").equations["all"]
    assert [name for name in equation.terms.column_names if "stage" in name] == [
        "stageII",
        "age:stageII",
    ]
    reference_level = equation.terms.basis_by_component["stageII"].levels[0]
    assert reference_level == "III"
    assert equation.support is None
    assert "event_count" not in (release_directory / "model.json").read_text()


def test_the_released_equation_tables_give_the_released_risk(release_directory):
    """The published coefficient and baseline tables give the same risk as the model file."""
    coefficients = read_released_table(release_directory, "equation_coefficients")
    baseline = read_released_table(release_directory, "equation_baseline").iloc[0]
    equation = chariot.load_model(release_directory / "model.json").equations["all"]
    assert coefficients.term.tolist() == equation.terms.column_names
    person = pd.DataFrame({"age": [55], "stage": "II", "carrier": 0, "site": "north"})
    linear_predictor = equation.terms.build_matrix(person)[0] @ coefficients.coefficient
    risk = 1 - baseline.survival ** np.exp(linear_predictor - baseline.centre)
    assert risk == pytest.approx(
        chariot.predict(release_directory / "model.json", person, years=5).risk[0]
    )


def test_released_coefficients_are_exact_or_suppressed(results, release_directory):
    """Only the coefficient that compares the sites north and south is published, and it is exact.

    The model is age * stage + carrier + site. Every other coefficient involves a level with under
    10 events: the reference stage, carriers, or a third site.
    """
    released = (
        read_released_table(release_directory, "coefficients").set_index("term").estimate.dropna()
    )
    assert released.index.str.fullmatch("site(north|south)").tolist() == [True]
    exact = results.coefficients.set_index("term").estimate
    assert released.to_numpy() == pytest.approx(exact[released.index], rel=1e-7)


def test_no_released_file_names_a_rare_level(release_directory):
    """The site "Royal Yacht" has one patient, so its name must not appear in any published file."""
    paths = [path for path in release_directory.rglob("*") if path.is_file()]
    assert len(paths) > 30
    assert [path.name for path in paths if b"Yacht" in path.read_bytes()] == []


def test_validation_reports_count_of_patients_without_risk(
    patients, results, release_directory, tmp_path
):
    """The published model gives no risk to patients in a level with under 10 development events.

    Validation excludes these patients and reports their number. It also saves a recalibrated model,
    models/level.json, which likewise gives them no risk.
    """
    complete_cases = patients.dropna()
    validation_results = chariot.validate(release_directory / "model.json", complete_cases, years=5)
    is_sparse = select_sparse_rows(complete_cases)
    assert f"no risk to {is_sparse.sum()} patients" in repr(validation_results)
    expected = chariot.validate(results.model, complete_cases[~is_sparse], years=5).measures
    assert validation_results.measures.estimate.to_numpy() == pytest.approx(
        expected.estimate, nan_ok=True
    )
    findings = (validation_results.release(tmp_path).parent / "findings.txt").read_text()
    assert "withholds a coefficient" in findings
    recalibrated = chariot.predict(tmp_path / "models/level.json", complete_cases, years=5)
    assert (recalibrated.risk.isna() == is_sparse).all()


def test_recalibrating_an_exact_model_releases_no_sparse_coefficient(patients, results, tmp_path):
    """Recalibration starts from a model that has not been through disclosure control.

    Its published result must still omit levels with under 10 events, and the name of the
    one-patient site "Royal Yacht".
    """
    complete_cases = patients.dropna()
    chariot.validate(results.model, complete_cases, years=5).release(tmp_path)
    recalibrated = chariot.predict(
        tmp_path / "models/level_and_slope.json", complete_cases, years=5
    )
    assert (recalibrated.risk.isna() == select_sparse_rows(complete_cases)).all()
    assert not any(b"Yacht" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_release_does_not_disclose_level_without_events(tmp_path):
    """Carriers have no events, so fitting keeps their coefficient finite with a weak prior.

    The warning about that prior would reveal the zero count, so no published file may contain it.
    """
    patients = simulate_cohort()
    patients.loc[patients.carrier == 1, "event"] = 0
    develop_model(patients, "age + carrier").release(tmp_path)
    # The pattern matches the .csv, .json and .txt files.
    assert not any("given a weak prior" in path.read_text() for path in tmp_path.rglob("*.[cjt]*"))


@pytest.mark.parametrize("threshold", [5, 10, 30])
@pytest.mark.parametrize("row_count", [200, 3000])
def test_released_baseline_matches_exact_baseline_on_covered_days(row_count, threshold):
    """The released baseline hazard is stored only on days at least `threshold` events apart.

    It is exact on those days and at the validation horizons (days 365, 1,789 and 1,826). On any
    other day for which it gives a prediction (`supports_horizon`), it is accurate to 1%.
    """
    patients = simulate_cohort(row_count)
    years = [1, 4.9, 5]
    results = develop_model(
        patients, "age", validation={"years": years}, disclosure={"threshold": threshold}
    )
    exact = results.model.equations["all"]
    released = build_released_model(results).equations["all"]
    bin_edges = np.add(released.days, 0.5)  # so that each interval includes its last day
    event_counts, _ = np.histogram(patients.time[patients.event == 1], bin_edges)
    assert event_counts.min() >= threshold
    assert released.supports_horizon(1826)
    for day in filter(released.supports_horizon, range(1, 3000)):
        is_exact = day in released.days or day in (365, 1789, 1826)
        error = abs(released.compute_log_baseline(day) - exact.compute_log_baseline(day))
        assert error < (1e-12 if is_exact else 0.0101)  # 1% is up to 0.01005 on the log scale


def test_continuous_term_dominated_by_one_patient_is_suppressed():
    """Only one patient has a nonzero `dose`, so the published model omits that coefficient.

    It gives the original risk at dose 0, and no risk at any other dose.
    """
    patients = simulate_cohort()
    patients["dose"] = 37.5 * (patients.index == patients.index[patients.event == 1][0])
    results = develop_model(patients, "age + dose")
    people = pd.DataFrame({"age": 60, "dose": [0, 37.5]})
    exact, released = (
        chariot.predict(model, people, years=5)
        for model in (results.model, build_released_model(results))
    )
    assert released.risk.to_numpy() == pytest.approx([exact.risk[0], np.nan], nan_ok=True)
    assert build_released_model(results).equations["all"].terms.column_names == ["age"]


def test_a_model_with_fewer_events_than_the_threshold_is_not_released(tmp_path):
    """A cohort of 100 has fewer than the 90 events required here, so nothing is published."""
    results = develop_model(simulate_cohort(100), "age", disclosure={"threshold": 90})
    with pytest.raises(chariot.InputError, match=r"disclosure\.threshold \(90\)"):
        results.release(tmp_path / "release")
    assert not (tmp_path / "release").exists()


def test_model_with_rare_level_in_formula_is_usable_after_release(patients, tmp_path):
    """The formula names a site with one patient. Only that site gets no published risk."""
    results = develop_model(patients.dropna(), f"age + I(site == '{RARE_SITE}')")
    results.release(tmp_path)
    people = pd.DataFrame({"age": 60, "site": ["north", RARE_SITE]})
    expected = [chariot.predict(results.model, people, years=5).risk[0], np.nan]
    risks = chariot.predict(tmp_path / "model.json", people, years=5).risk
    assert risks.tolist() == pytest.approx(expected, nan_ok=True)
