"""Import a published Cox or logistic equation from a YAML file. See docs/how-to/prediction.md."""

import math
from collections.abc import Mapping
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from pydantic import Field, ValidationError

from chariot.errors import InputError, raise_if_errors
from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.equation import Equation
from chariot.models.equation_terms import EquationTermParser, parse_published_number
from chariot.models.logistic import LogisticModel, LogisticParameters
from chariot.models.study_model import ModelProvenance, StudyModel
from chariot.names import find_duplicates
from chariot.stats.formula.formula import list_formula_variables
from chariot.stats.formula.model_spec import DesignColumn
from chariot.study.base import UNIQUE_NAMES_VALIDATOR, FrozenModel, parse_horizon, to_horizon_days
from chariot.study.cohort import Predictor
from chariot.study.interventions import InterventionsConfig
from chariot.study.loading import MAX_FILE_BYTES, format_validation_errors

NonEmptyDict = Annotated[dict[str, Any], Field(min_length=1)]
NonEmptyText = Annotated[str, Field(min_length=1)]

MAX_HORIZON_YEARS = 50  # a larger number is probably in months or days


class EquationParameters(FrozenModel):
    """Published parameters. Each is given either at the top level or in every group."""

    coefficients: NonEmptyDict | None = None
    intercept: Any = None  # of a logistic equation, which has none of the fields below
    baseline_survival: NonEmptyDict | None = None
    baseline_cumulative_hazard: NonEmptyDict | None = None
    centre: Any = None
    means: NonEmptyDict | None = None

    @property
    def specified_fields(self) -> dict[str, Any]:
        """The parameters, such as `coefficients`, that the file gives a value for.

        Fields that subclasses add, such as `title`, are left out.
        """
        return {
            key: value for key, value in self if key in EquationParameters.model_fields and value
        }


class GroupParameters(EquationParameters):
    """The parameters of one group, such as `{"sex": "female"}`."""

    group: dict[str, str]


class EquationFile(EquationParameters):
    """The schema of an equation's YAML file."""

    title: NonEmptyText
    outcome: NonEmptyText
    source: NonEmptyText = "a published equation"
    # For a survival equation. A Fine-Gray equation has the same form, but predicts the second.
    estimand: Literal["net_risk", "cumulative_incidence"] | None = None
    predictors: Annotated[tuple[Predictor, ...], UNIQUE_NAMES_VALIDATOR]
    equations: tuple[GroupParameters, ...] = ()


class _EquationLoader(yaml.CSafeLoader):
    """YAML loader that keeps scalars such as `no` or `010` as text and records duplicate keys."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.errors: list[str] = []

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct a YAML mapping, adding a message to `errors` for each duplicate key."""
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        line_numbers = {key.value: key.start_mark.line + 1 for key in keys}
        duplicate_keys = find_duplicates(key.value for key in keys)
        self.errors += [f"line {line_numbers[key]}: duplicate key {key}" for key in duplicate_keys]
        return super().construct_mapping(node, deep)


def import_equation(path: Path) -> StudyModel:
    """Return the model described by the YAML file, or raise one `InputError` listing all errors."""
    try:
        return _build_model(*_read_equation_file(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_equation_file(path: Path) -> tuple[EquationFile, list[str]]:
    """Return the schema-validated file and its duplicate-key errors."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"an equation file must be at most {MAX_FILE_BYTES:,} bytes")
    loader = _EquationLoader(path.read_bytes())
    try:
        entries = loader.get_single_data()
    except yaml.YAMLError as error:
        raise InputError(
            f"{error}\nUse UTF-8, indent with spaces rather than tabs, and quote text such as "
            '">50" or "Model 1: basic"'
        ) from None
    if not isinstance(entries, dict):
        raise InputError("expected an equation written as `key: value`")
    try:
        return EquationFile.model_validate(entries), loader.errors
    except ValidationError as error:
        raise_if_errors([*loader.errors, *format_validation_errors(error)])
        raise


def _build_model(file: EquationFile, errors: list[str]) -> StudyModel:
    """Build a risk model from an equation file, with one equation per group (such as sex).

    `errors` has the problems already found in the file. They are raised together with new ones.
    """
    # A file with no `equations` has one model for all patients, with top-level parameters only.
    groups = file.equations or (GroupParameters(group={}),)
    errors += _validate_groups(groups, file.predictors)
    equations = {}
    used_variables = set[str]()
    for group_config in groups:
        name = ", ".join(group_config.group.values())
        parser = EquationTermParser(file.predictors)
        duplicate_keys = [
            key for key in group_config.specified_fields if key in file.specified_fields
        ]
        parser.errors += [
            f"{key} is given both in this group and at the top level; remove one"
            for key in duplicate_keys
        ]
        parameters = EquationParameters(**file.specified_fields | group_config.specified_fields)
        if equation := _build_equation(parameters, group_config.group, parser):
            equations[name or "all"] = equation
        errors += [f"{name}: {error}" if name else error for error in parser.errors]
        used_variables.update(group_config.group.keys())
        for term in parameters.coefficients or {}:
            used_variables.update(list_formula_variables(term))
    errors += [
        f"predictors: no term uses {predictor.name}; add its coefficient, or remove it"
        for predictor in file.predictors
        if predictor.name not in used_variables
    ]
    horizons = {equation.tabulated_days for equation in equations.values()}
    if len(horizons) > 1:
        errors.append(
            "equations: every group needs its baseline at the same horizons, or else an intercept"
        )
    elif file.estimand and horizons == {()}:
        errors.append("estimand: a logistic equation predicts a probability; remove this key")
    raise_if_errors(list(dict.fromkeys(errors)))
    return StudyModel(
        title=file.title,
        source=ModelProvenance(description=file.source, synthetic=False, extends_chariot=False),
        predictors=file.predictors,
        calendar=None,
        offsets={},
        interventions=InterventionsConfig(outcome=file.outcome),
        equations=equations,
        declared_risk_type=file.estimand,
    )


def _validate_groups(
    groups: tuple[GroupParameters, ...], predictors: tuple[Predictor, ...]
) -> list[str]:
    """Return errors unless every combination of the grouping levels has exactly one equation.

    Each of `groups` has one equation's parameters. Its `group` gives the levels that the equation
    applies to, such as {"sex": "female"}.
    """
    levels = {predictor.name: predictor.levels for predictor in predictors if predictor.levels}
    group_variables = list(groups[0].group)
    if any(set(group_config.group) != set(group_variables) for group_config in groups):
        return ["equations: every `group` must name the same predictors"]
    if unknown_names := [name for name in group_variables if name not in levels]:
        return [f"equations: {name} is not a categorical predictor" for name in unknown_names]
    actual = [
        tuple(group_config.group[name] for name in group_variables) for group_config in groups
    ]
    expected = list(product(*(levels[name] for name in group_variables)))
    invalid_by_message = {
        "is not among the levels of " + ", ".join(group_variables): [
            combination for combination in actual if combination not in expected
        ],
        "has two equations": find_duplicates(actual),
        "has no equation": [combination for combination in expected if combination not in actual],
    }
    return [
        f"equations: {', '.join(group) or 'everyone'} {message}"
        for message, invalid_groups in invalid_by_message.items()
        for group in invalid_groups
    ]


def _build_equation(
    parameters: EquationParameters, group: dict[str, str], parser: EquationTermParser
) -> Equation | None:
    """Build the equation of one patient group, such as {"sex": "female"}, from published values.

    Errors are appended to `parser.errors`. If there are any, return None.
    """
    if not parameters.coefficients:
        parser.errors.append("`coefficients` is required")
    coefficients = parser.parse_entries(parameters.coefficients or {}, "coefficients")
    if parameters.intercept is None:
        centre = _compute_centre(parameters, coefficients, parser)
        hazards = _parse_baseline(parameters, parser.errors)
    else:
        centre, hazards = -_parse_intercept(parameters, parser.errors), {}
    try:
        spec = parser.build_spec(list(coefficients))
    except InputError as error:
        parser.errors.append(f"coefficients: {error}")
    if parser.errors:
        return None
    lower_triangle_size = len(coefficients) * (len(coefficients) + 1) // 2
    fields: dict[str, Any] = {
        "coefficients": tuple(coefficients.values()),
        "covariance": (0.0,) * lower_triangle_size,  # zero, because papers do not report it
        "centre": centre,
    }
    if parameters.intercept is not None:
        return LogisticModel(group=group, terms=spec, fits=(LogisticParameters(**fields),))
    fit = CoxParameters(**fields, hazard=tuple(hazards.values()))
    return CoxModel(group=group, terms=spec, days=tuple(hazards), fits=(fit,))


def _parse_intercept(parameters: EquationParameters, errors: list[str]) -> float:
    """Return a logistic equation's intercept. On an error, append it to `errors` and return 0."""
    errors += [
        f"{key} is for a survival equation, and intercept for a logistic one; remove one of them"
        for key in parameters.specified_fields
        if key not in ("coefficients", "intercept")
    ]
    return _parse_number(parameters.intercept, "intercept", errors)


def _parse_number(raw_value: Any, key: str, errors: list[str]) -> float:
    """Parse the setting `key` as one number. On an error, append it to `errors` and return 0."""
    try:
        return parse_published_number(raw_value)
    except InputError as error:
        errors.append(f"{key}: {error}")
        return 0


def _parse_baseline(parameters: EquationParameters, errors: list[str]) -> dict[int, float]:
    """Return `{days: cumulative hazard}` from whichever form of the baseline is given."""
    survival = parameters.baseline_survival
    hazards = parameters.baseline_cumulative_hazard
    if survival and not hazards:
        return _parse_baseline_survival(survival, errors)
    if hazards and not survival:
        return _parse_baseline_hazards(hazards, errors)
    errors.append(
        "give either baseline_survival or baseline_cumulative_hazard by years, as in {5: 0.92}; "
        "or intercept, for a logistic equation"
    )
    return {}


def _compute_centre(
    parameters: EquationParameters,
    coefficients: dict[DesignColumn, float],
    parser: EquationTermParser,
) -> float:
    """Return the value of the linear predictor to which the published baseline hazard refers.

    The file must give either this value (`centre`) or the mean of each term (`means`). There is no
    default, because a wrong value would bias every risk. On an error, append it to `parser.errors`
    and return 0.
    """
    if (parameters.centre is None) == (parameters.means is None):
        parser.errors.append(
            "give either centre (the linear predictor at which the baseline applies) or means "
            "(of the terms); write `centre: 0` if the linear predictor is not centred"
        )
    elif parameters.means:
        # A term that failed to parse already has an error, so must not also be called unmatched.
        had_no_errors = not parser.errors
        means = parser.parse_entries(parameters.means, "means")
        if means.keys() == coefficients.keys():
            return sum(beta * means[column] for column, beta in coefficients.items())
        parser.errors += [
            f"means: {':'.join(column)} has no {'coefficient' if column in means else 'mean'}; "
            "means must have the same keys as coefficients, with 0 for a term that is not centred"
            for column in sorted(means.keys() ^ coefficients.keys())
            if had_no_errors
        ]
    else:
        return _parse_number(parameters.centre, "centre", parser.errors)
    return 0


def _parse_baseline_survival(entries: Mapping[str, Any], errors: list[str]) -> dict[int, float]:
    """Convert `{years: survival}` to `{days: cumulative hazard}`, appending to `errors`."""
    key = "baseline_survival"
    survival = _parse_horizon_values(entries, key, errors)
    for value in survival.values():
        if not 0 < value < 1:
            hint = f"; if it is a percentage, write {value / 100:g}" if 1 < value < 100 else ""
            errors.append(f"{key}: {value:g} is not between 0 and 1{hint}")
    survival = {day: value for day, value in survival.items() if 0 < value < 1}
    values = list(survival.values())
    if any(previous < current for previous, current in pairwise(values)):
        errors.append(f"{key}: survival increases with time; if these are risks, give 1 - risk")
    elif len(set(values)) == 1 and values[0] < 0.5:
        # A constant value below 0.5 is more likely to be a risk that was entered as a survival.
        errors.append(
            f"{key}: {values[0]:g} looks like a risk; if so, write {1 - values[0]:.10g}. If "
            f"survival is this low, give {-math.log(values[0]):.10g} as baseline_cumulative_hazard"
        )
    return {day: -math.log(value) for day, value in survival.items()}


def _parse_baseline_hazards(entries: Mapping[str, Any], errors: list[str]) -> dict[int, float]:
    """Convert `{years: cumulative hazard}` to `{days: cumulative hazard}`; append to `errors`."""
    key = "baseline_cumulative_hazard"
    hazards = _parse_horizon_values(entries, key, errors)
    errors += [f"{key}: {value:g} must be positive" for value in hazards.values() if value <= 0]
    if any(previous > current for previous, current in pairwise(hazards.values())):
        errors.append(
            f"{key}: values decrease with time; give survival probabilities as baseline_survival"
        )
    return hazards


def _parse_horizon_values(
    entries: Mapping[str, Any], key: str, errors: list[str]
) -> dict[int, float]:
    """Parse `{horizon: value}` to `{days: value}`, sorted by day.

    Each invalid entry adds a message to `errors`, prefixed with `key`, the name of the setting.
    """
    values: dict[int, float] = {}
    for raw_years, value in entries.items():
        try:
            years = parse_horizon(raw_years.replace("·", "."))  # as some journals print decimals
            if years > MAX_HORIZON_YEARS:
                raise InputError(f"the horizon must be at most {MAX_HORIZON_YEARS} years")
            if to_horizon_days(years) in values:
                raise InputError("duplicate horizon")
            values[to_horizon_days(years)] = parse_published_number(value)
        except ValueError as error:
            errors.append(f"{key}: {raw_years}: {error}")
    return dict(sorted(values.items()))
