"""A family that is defined only here, and registered, can be developed, validated and served."""

from typing import ClassVar

import numpy as np
import pytest
import statsmodels.api as sm
from adapters.simulation import FIVE_YEARS, get_measure
from families.contract import ModelContract
from fastapi.testclient import TestClient
from small_cohorts import add_outcome, simulate_cohort

import chariot
from chariot.analyses.families.protocols import FitResult
from chariot.analyses.families.registry import ESTIMATORS
from chariot.app.server import create_app
from chariot.cohort.patients import build_group_formula
from chariot.models.equation import Equation
from chariot.models.families import EQUATION_TYPES
from chariot.stats.formula.model_spec import ModelSpec
from chariot.validation.designs import DESIGNS


class ExponentialModel(Equation):
    """A model in which each patient's hazard is constant over time."""

    family: ClassVar[str] = "exponential"

    design: ModelSpec
    intercept: float  # the log hazard per day
    slopes: tuple[float, ...]
    follow_up_days: int

    @property
    def risk_type(self):
        return "net_risk"

    @property
    def variables(self):
        return self.design.variables

    @property
    def last_day(self):
        return self.follow_up_days

    def predict_risk(self, data, horizon_days):
        log_hazard = self.intercept + self.design.compute_linear_predictor(data, self.slopes)
        return -np.expm1(-np.exp(log_hazard) * self.require_horizon(horizon_days))


class ExponentialEstimator:
    def fit(self, imputed, study, group):
        """Fit a Poisson regression to each imputed cohort, and average the coefficients.

        With follow-up time as the exposure, this is equivalent to an exponential survival model.
        `study` is the configuration, and `group` names the patients to be modelled, such as women.
        """
        design = build_group_formula(study, group).build_model_spec(imputed[0].patients)
        coefficients = []
        for cohort in imputed:
            matrix = sm.add_constant(design.build_matrix(cohort.patients))
            poisson = sm.GLM(1 * cohort.event, matrix, sm.families.Poisson(), exposure=cohort.time)
            coefficients.append(poisson.fit().params)
        intercept, *slopes = np.mean(coefficients, axis=0)
        last_day = int(imputed.observed.time.max())
        return FitResult(
            ExponentialModel(
                design=design, intercept=intercept, slopes=slopes, follow_up_days=last_day
            )
        )


@pytest.fixture(scope="module", autouse=True)
def register_family():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EQUATION_TYPES, "exponential", ExponentialModel)
        patch.setitem(ESTIMATORS, "exponential", ExponentialEstimator())
        yield


AGE_LOG_HAZARD_RATIO = 0.05
SPLIT_OPTIONS = {"temporal": {"by": "entry", "cut": 6}, "clusters": {"by": "centre"}}
SETTINGS = {
    "validation": {"years": [5]},
    "imputation": {"chains": 2, "iterations": 2},
}


def simulate_patients(seed, row_count=2000):
    """Simulate constant hazards that depend on age and treatment. Some ages are missing."""
    rng = np.random.default_rng(seed)
    people = simulate_cohort(row_count, seed)[["age", "treated"]].assign(
        entry=rng.uniform(0, 10, row_count), centre=rng.choice(["a", "b", "c"], row_count)
    )
    hazard = 0.05 * np.exp(AGE_LOG_HAZARD_RATIO * (people.age - 60) - 0.5 * people.treated)
    patients = add_outcome(people, hazard, rng)
    return patients.assign(age=patients.age.mask(rng.random(row_count) < 0.05))


def develop_exponential(**sections):
    return chariot.develop(
        simulate_patients(seed=1),
        "age + treated",
        model={"family": "exponential"},
        **SETTINGS | sections,
    )


def assert_calibrated(results):
    """Assert that calibration is perfect to within 3 standard errors, as the model is correct."""
    for measure in ("slope", "observed_over_expected"):
        row = get_measure(results, measure)
        standard_error = (row.upper - row.lower) / (2 * 1.96)
        assert abs(row.estimate - 1) < 3 * standard_error


@pytest.fixture(scope="module")
def model():
    return develop_exponential().model


@pytest.fixture
def people():
    return simulate_patients(seed=2, row_count=100).dropna()


class TestContract(ModelContract):
    pass


def test_fit_recovers_the_true_hazard_ratio(model):
    """The model has one equation, for all patients. Its first slope is the coefficient of age."""
    assert model.equations["all"].slopes[0] == pytest.approx(AGE_LOG_HAZARD_RATIO, abs=0.015)


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_validates_it(design):
    """The exponential model is well calibrated under every validation design."""
    results = develop_exponential(
        split={"design": design, **SPLIT_OPTIONS.get(design, {})}, bootstrap={"samples": 5}
    )
    assert_calibrated(results)


def test_model_is_not_released_without_disclosure_rules(tmp_path):
    with pytest.raises(chariot.InputError, match="disclosure control has no rules"):
        develop_exponential().release(tmp_path)


def test_external_validation_of_its_file(model, tmp_path):
    model.save(tmp_path / "model.json")
    results = chariot.validate(tmp_path / "model.json", simulate_patients(seed=2), **SETTINGS)
    assert_calibrated(results)
    assert results.release(tmp_path / "release").exists()


def test_external_target_matches_validate(model, tmp_path):
    """Running the "external" validation analysis on a saved model equals calling `validate`."""
    model.save(tmp_path / "model.json")
    patients = simulate_patients(seed=2)
    external = {"model": tmp_path / "model.json"}
    results = chariot.run_target(
        "external", patients, "age + treated", external=external, **SETTINGS
    )
    assert results.measures.equals(chariot.validate(model, patients, **SETTINGS).measures)


def test_predict_and_the_calculator_give_its_risks(model, people):
    """`chariot.predict`, and the web calculator's JSON API and HTML form, match `predict_risk`."""
    expected = model.predict_risk(people, FIVE_YEARS)
    assert chariot.predict(model, people, years=5).risk.tolist() == pytest.approx(expected)
    client = TestClient(create_app(model), base_url="http://localhost")
    person = {"age": people.age.iloc[0], "treated": bool(people.treated.iloc[0])}
    response = client.post("/api/predict", json={"person": person, "years": 5})
    assert response.json()["risk"] == pytest.approx(expected[0])
    page = client.post("/", data=person | {"treated": people.treated.iloc[0], "horizon-years": 5})
    assert f"{100 * expected[0]:.2f}%" in page.text
