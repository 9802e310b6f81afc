"""Every registered model family, and every adapter, satisfies the same contract."""

import pytest
from adapters.simulation import simulate_score_patients
from families.contract import AdapterContract, ModelContract
from lifetime.cohorts import fit_lifetime_model, simulate_gompertz_cohort
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import chariot
from chariot.analyses.families.registry import ESTIMATORS
from chariot.models.adapters import AdapterOptions, adapt_model
from chariot.models.families import EQUATION_TYPES
from chariot.models.loading import load_file_or_score
from chariot.models.scores.coefficients import EQUATIONS
from chariot.study.cohort import DataConfig

PATIENTS = simulate_gompertz_cohort(1500, seed=1)  # with competing events
BINARY_PATIENTS = PATIENTS.drop(columns="time").assign(event=1 * (PATIENTS.event == 1))
FEATURES = PATIENTS[["age", "x", "frail"]]
SURVIVAL_OUTCOMES = Surv.from_arrays(PATIENTS.event == 1, PATIENTS.time)
# A lifetime model covers these people's ages for the next 10 years.
PEOPLE = FEATURES[FEATURES.age.between(45, 70)].head(100)


def develop_model(patients, **model_settings):
    """Develop a model with multiple imputation, after deleting `x` for every tenth patient."""
    settings = {"model": model_settings, "imputation": {"chains": 2, "iterations": 2}}
    incomplete = patients.assign(x=patients.x.mask(patients.patid % 10 == 0))
    return chariot.develop(incomplete, "rcs(age, 3) + x + frail", **settings).model


MODEL_BUILDERS = {
    "cox": lambda: develop_model(PATIENTS, competing_events="censor"),
    "cause_specific": lambda: develop_model(PATIENTS),
    "logistic": lambda: develop_model(BINARY_PATIENTS, family="logistic"),
    "lifetime": lambda: fit_lifetime_model(PATIENTS),
}


class LinearRisk:
    """A model with only the method `predict_risk`."""

    def predict_risk(self, data, horizon_days):
        """Return a risk that rises linearly with time, to age / 100 at 10 years (3652 days)."""
        return data.age / 100 * horizon_days / 3652


def fit_classifier():
    """Fit a random forest of 5 trees to the binary outcome."""
    return RandomForestClassifier(5, min_samples_leaf=50, random_state=1).fit(
        FEATURES, BINARY_PATIENTS.event
    )


def adapt(model, patients=PATIENTS, years=()):
    """Wrap another library's `model` as a `StudyModel`. `years` are the horizons to predict."""
    study_model, _ = adapt_model(model, patients, AdapterOptions(DataConfig(), years))
    return study_model


ADAPTER_BUILDERS = {
    "CoxFit": lambda: adapt(chariot.fit_cox(PATIENTS, "age + x + strata(frail)")),
    "scikit-survival pipeline": lambda: adapt(
        make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis()).fit(FEATURES, SURVIVAL_OUTCOMES)
    ),
    "survival forest": lambda: adapt(
        RandomSurvivalForest(3, min_samples_leaf=50, random_state=1).fit(
            FEATURES, SURVIVAL_OUTCOMES
        )
    ),
    "classifier at one horizon": lambda: adapt(fit_classifier(), years=[5]),
    "classifier of a binary outcome": lambda: adapt(fit_classifier(), BINARY_PATIENTS),
    "predict_risk only": lambda: adapt(LinearRisk()),
}


def test_every_registered_family_is_tested():
    """`EQUATION_TYPES` and `ESTIMATORS` are the registries of model families, keyed by name.

    `MODEL_BUILDERS` has the families that `TestFamilies` tests. The remaining family, "score", is
    tested by `TestPublishedScores`.
    """
    assert {*EQUATION_TYPES, *ESTIMATORS} == {*MODEL_BUILDERS, "score"}


@pytest.fixture
def people():
    return PEOPLE


class TestFamilies(ModelContract):
    @pytest.fixture(scope="class", params=MODEL_BUILDERS)
    @staticmethod
    def model(request):
        model = MODEL_BUILDERS[request.param]()
        # "all" is the key of the single equation that covers every patient.
        assert model.equations["all"].family == request.param
        return model


class TestPublishedScores(ModelContract):
    @pytest.fixture(params=EQUATIONS)
    def model(self, request, people):
        """Each published score, loaded by name. The columns of `people` select its lipid units."""
        return load_file_or_score(request.param, has_column=people.columns.__contains__)

    @pytest.fixture
    def people(self):
        return simulate_score_patients(seed=1, row_count=100)


class TestAdapters(AdapterContract):
    @pytest.fixture(scope="class", params=ADAPTER_BUILDERS)
    @staticmethod
    def model(request):
        return ADAPTER_BUILDERS[request.param]()
