"""Derive the study configuration for an external validation from the saved model."""

from collections.abc import Callable
from math import exp

from chariot.models.horizons import days_to_years
from chariot.models.study_model import StudyModel
from chariot.names import quote_identifier
from chariot.stats.formula.formula import list_formula_variables
from chariot.stats.formula.model_spec import Basis
from chariot.study import StudyConfig
from chariot.study.analysis import ValidationConfig
from chariot.study.base import Overrides, to_horizon_days
from chariot.study.cohort import AGE, SEX


def build_model_config(model: StudyModel) -> Overrides:
    """Return the study settings that describe a saved `model`, so that it can be validated.

    - `by` lists the variables with a separate equation per level, such as sex.
    - `effects` are the fixed hazard ratios of treatment changes during follow-up. The model stores
      their logarithms as `offsets`.
    """
    # Each design matrix column is a tuple of components, with more than one for an interaction.
    terms = [
        ":".join(
            _format_basis(equation.terms.basis_by_component[component], model)
            for component in column
        )
        for equation in model.regressions
        for column in equation.terms.columns
    ]
    # A coefficient that was withheld for confidentiality has no design matrix column. Patients who
    # need that coefficient get no prediction, and its variable is required to identify them.
    terms += [
        _format_basis(basis, model)
        for equation in model.regressions
        if equation.withheld
        for basis in equation.terms.bases
    ]
    # An equation that is not a regression has no terms, so its predictors are imputed linearly.
    terms += [
        quote_identifier(name)
        for equation in model.equations.values()
        if not equation.regressions
        for name in equation.variables
    ]
    if model.age_range:  # age is the time scale, so it need not be a term
        terms.append(AGE)
    is_net_risk = model.estimand.risk_type == "net_risk"
    effects = {
        name: {"ratio": exp(log_ratio), "scale": "hazard"}
        for name, log_ratio in model.offsets.items()
    }
    return {
        "title": model.title,
        "predictors": [
            predictor.model_dump() for predictor in model.predictors if predictor.name != SEX.name
        ],
        "by": list(next(iter(model.equations.values())).group),
        "model": {
            "formula": " + ".join(dict.fromkeys(terms)),  # used only for imputation
            "outcome_type": "binary" if model.estimand.risk_type == "probability" else None,
            "competing_events": "censor" if is_net_risk else "model",
            "effects": effects,
            "exposures": model.model_dump().get("exposures"),
            "effect_multiplier": 1,  # apply `effects` unscaled
            "calendar_time": model.calendar and model.calendar.variable,
        },
    }


def list_default_horizons(model: StudyModel) -> list[float]:
    """Return the default horizons (years) that the model covers, or else its longest horizon."""
    default_years = list(ValidationConfig().years)
    if not model.has_horizon:  # a binary outcome ignores the defaults
        return default_years
    covered = [years for years in default_years if model.supports_horizon(to_horizon_days(years))]
    return covered or [days_to_years(model.last_day)]


def adapt_config_to_model(
    model: StudyModel, study: StudyConfig, has_column: Callable[[str], bool]
) -> Overrides:
    """Return the configuration overrides that let `study` validate `model` on external data.

    - `by` (the variables with a separate equation per level, such as sex) and the hazard ratios of
      treatment changes (`effects`) are taken from the model.
    - A study predictor is dropped if the model does not use it and the data lack its column.
    - Subgroups and the auxiliary imputation formula are dropped if they use a dropped predictor.
    - Retained predictors keep the study's units, so a mismatch with the model can be reported.
    """
    model_config = build_model_config(model)
    required = {predictor.name for predictor in model.predictors}
    retained = [
        predictor
        for predictor in study.predictors
        if predictor.name in required or has_column(predictor.name)
    ]
    added = [entry for entry in model_config["predictors"] if entry["name"] not in study.columns]
    available = {SEX.name, *required, *(predictor.name for predictor in retained)}
    used_variables = {name for equation in model.equations.values() for name in equation.variables}
    # Keep the study's formula if it has all the model's variables, and no unavailable ones.
    if used_variables <= set(list_formula_variables(study.model.formula)) <= available:
        model_config["model"]["formula"] = study.model.formula
    model_config["model"]["effects"] = {
        # Set the study's own treatment effects to None, so that only the model's remain.
        **dict.fromkeys(study.model.effects),
        **model_config["model"]["effects"],
    }
    auxiliary = study.imputation.auxiliary
    return {
        "predictors": [*(predictor.model_dump() for predictor in retained), *added],
        "by": model_config["by"],
        "model": model_config["model"],
        "imputation": {
            "auxiliary": auxiliary if set(list_formula_variables(auxiliary)) <= available else ""
        },
        "validation": {
            "subgroups": [
                subgroup.model_dump()
                for subgroup in study.validation.subgroups
                if subgroup.by in available
            ]
        },
    }


def _format_basis(basis: Basis, model: StudyModel) -> str:
    """Format one variable's `basis` as a formula term, such as `rcs(age, 3)`.

    The formula is used only for imputation, so a spline need not have the fitted knots, which can
    differ by sex. It gets default knots, as many as the variable has in any equation of `model`.
    `fp` is a fractional polynomial.
    """
    name = basis.variable if basis.computed else quote_identifier(basis.variable)
    if basis.knots:
        knot_count = max(
            len(other.knots)
            for equation in model.regressions
            for other in equation.terms.bases
            if other.variable == basis.variable
        )
        return f"rcs({name}, {knot_count})"
    return f"fp({name}, {list(basis.powers)})" if basis.powers else name
