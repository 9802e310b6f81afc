"""The contract that every risk model must satisfy. Subclass `ModelContract` to test a model."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import chariot
from chariot.errors import InputError
from chariot.models.protocols import RiskModel
from chariot.stats.formula.design_matrix import ModelInputs

# 30 days; 1, 2, 4, 5 and 10 years; and none, as for a binary outcome.
POSSIBLE_HORIZONS = (30, 365, 730, 1461, 1826, 3652, None)
IMPOSSIBLE_HORIZONS = (-1, 0, 100_000)


def list_supported_horizons(model):
    horizons = list(filter(model.supports_horizon, POSSIBLE_HORIZONS))
    assert horizons
    return horizons


class ModelContract:
    """Tests of the fixtures `model`, a `StudyModel`, and `people`, its complete inputs."""

    def test_model_implements_the_protocol(self, model):
        assert isinstance(model, RiskModel)

    def test_risks_are_probabilities_that_differ_between_people(self, model, people):
        for horizon in list_supported_horizons(model):
            risk = model.predict_risk(people, horizon)
            assert (risk.shape, risk.dtype) == ((len(people),), np.float64)
            assert ((risk >= 0) & (risk <= 1)).all()
        assert risk.min() < risk.max()

    def test_risks_do_not_decrease_with_the_horizon(self, model, people):
        risks = [model.predict_risk(people, horizon) for horizon in list_supported_horizons(model)]
        assert (np.diff(risks, axis=0) >= 0).all()

    def test_risks_do_not_depend_on_row_order_or_batches(self, model, people):
        horizon = list_supported_horizons(model)[-1]
        expected = model.predict_risk(people, horizon)
        shuffled_rows = np.random.default_rng(1).permutation(len(people))
        # All rows reordered, a subset, a single row, and a duplicated row.
        for rows in (shuffled_rows, shuffled_rows[:7], [3], [3, 3]):
            assert_allclose(model.predict_risk(people.iloc[rows], horizon), expected[rows], 1e-12)

    def test_risks_need_only_the_predictors_and_leave_them_unchanged(self, model, people):
        horizon = list_supported_horizons(model)[-1]
        names = [predictor.name for predictor in reversed(model.predictors)]
        inputs = people[names].copy()
        assert_allclose(model.predict_risk(inputs, horizon), model.predict_risk(people, horizon))
        assert inputs.equals(people[names])

    def test_unsupported_horizons_raise_an_input_error(self, model, people):
        assert not any(map(model.supports_horizon, IMPOSSIBLE_HORIZONS))
        for horizon in (*POSSIBLE_HORIZONS, *IMPOSSIBLE_HORIZONS):
            if not model.supports_horizon(horizon):
                with pytest.raises(InputError):
                    model.predict_risk(people, horizon)

    def test_only_a_probability_has_no_horizon(self, model):
        """A model of a binary outcome supports only the horizon None. Other models reject None."""
        is_probability = model.estimand.risk_type == "probability"
        assert model.supports_horizon(None) == is_probability
        assert (list_supported_horizons(model) == [None]) == is_probability

    def test_validation_uses_the_same_risks_as_prediction(self, model, people):
        """Validation computes risks with `build_predictions`, and prediction with `predict_risk`.

        Each patient group, such as women, has its own fitted `equation`.
        """
        for equation, rows in model.iter_groups(people):
            predictions = equation.build_predictions(ModelInputs(people[rows]))
            assert np.isfinite(predictions.linear_predictor).all()
            for horizon in list_supported_horizons(model):
                expected = equation.predict_risk(people[rows], horizon)
                actual = predictions.select_horizon(horizon).predict_risk(horizon)
                assert_allclose(actual, expected, rtol=1e-10)

    def test_repr_is_short_and_states_the_estimand(self, model):
        text = repr(model)
        assert model.title in text
        assert str(model.estimand) in text
        assert len(text) < 800  # about ten lines

    def test_pickled_model_gives_the_same_risks(self, model, people):
        assert_same_model(pickle.loads(pickle.dumps(model)), model, people)

    def test_saved_model_gives_the_same_risks(self, model, people, tmp_path):
        model.save(tmp_path / "model.json")
        assert_same_model(chariot.load_model(tmp_path / "model.json"), model, people)


def assert_same_model(actual, expected, people):
    """Assert equal estimands and horizons, and equal risks to a relative tolerance of 1e-12."""
    assert actual.estimand == expected.estimand
    assert list_supported_horizons(actual) == list_supported_horizons(expected)
    for horizon in list_supported_horizons(expected):
        assert_allclose(
            actual.predict_risk(people, horizon), expected.predict_risk(people, horizon), 1e-12
        )


class AdapterContract(ModelContract):
    """The contract of a model from another library, which has no JSON form."""

    test_saved_model_gives_the_same_risks = None  # not applicable

    def test_saving_is_rejected(self, model, tmp_path):
        with pytest.raises(ValueError, match="pickle it instead"):
            model.save(tmp_path / "model.json")
        assert not (tmp_path / "model.json").exists()
