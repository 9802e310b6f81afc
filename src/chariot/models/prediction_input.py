"""Define, read and validate the input columns of a prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import pandas as pd

from chariot.cohort.inputs.table import InputTable, read_table
from chariot.cohort.inputs.units import format_range_error
from chariot.cohort.inputs.values import EMPTY_CELL_MESSAGE
from chariot.errors import InputError, raise_if_errors
from chariot.io.formats import TableOrPath
from chariot.models.equation import Equation
from chariot.models.interventions import encode_levels
from chariot.models.scenarios import FactorValues, Scenario, build_null_scenario
from chariot.models.study_model import StudyModel
from chariot.names import normalize_header
from chariot.stats.arrays import BoolArray
from chariot.study.cohort import AGE, Predictor

VISIT0_SUFFIX = "_visit0"  # suffix of a column measured at the first visit (visit 0)
BMI = "bmi"
HEIGHT = Predictor(name="height_cm", type="number", label="Height", unit="cm", range=(100, 250))
WEIGHT = Predictor(name="weight_kg", type="number", label="Weight", unit="kg", range=(20, 300))
BMI_TOLERANCE = 0.5  # kg/m²; a larger difference from weight / height² is not due to rounding
NO_INTERVAL_NOTE = "The released model withholds the interval, to protect a small count"
MAX_EXTRAPOLATION = 3  # change in log hazard, a hazard ratio of about 20


@dataclass(frozen=True)
class PredictionInput:
    """Validated prediction inputs, with row masks of the imputed values and of each note."""

    table: InputTable
    is_follow_up: bool
    reference_values: pd.DataFrame  # modifiable factors at visit 0, other predictors as of today
    factors: FactorValues
    imputed_masks: dict[str, BoolArray]
    notes: list[tuple[str, BoolArray]]


def list_required_columns(model: StudyModel) -> list[Predictor]:
    """Return the model's predictors except calendar time, which has a default."""
    calendar = model.calendar and model.calendar.variable
    return [predictor for predictor in model.predictors if predictor.name != calendar]


def can_derive_bmi(model: StudyModel) -> bool:
    """Return whether BMI may be derived from weight: BMI is a predictor and weight is not."""
    types = {predictor.name: predictor.type for predictor in model.predictors}
    return types.get(BMI) == "number" and WEIGHT.name not in types


def list_optional_columns(model: StudyModel) -> list[Predictor]:
    """Return the input columns that a prediction may use but does not require.

    - Calendar time, height and weight.
    - Whether a person already has a treatment, in the column named by an intervention's `unless`.
    - The modifiable risk factors' values at the first visit (visit 0).
    """
    null_scenario = build_null_scenario(model)
    predictors = {predictor.name: predictor for predictor in model.predictors}
    interventions = null_scenario.interventions
    columns = [predictors[model.calendar.variable]] if model.calendar else []
    # An amount with `over_height_squared`, such as weight loss, is converted to a change in BMI.
    if can_derive_bmi(model) or any(
        intervention.amount and intervention.amount.over_height_squared
        for intervention in interventions.named.values()
    ):
        columns += [HEIGHT, WEIGHT]
    for treatment_column in dict.fromkeys(
        intervention.unless for intervention in interventions.named.values() if intervention.unless
    ):
        columns.append(
            Predictor(name=treatment_column, type="flag", label=f"Already on {treatment_column}")
        )
    visit0_columns = [predictors[name] for name in interventions.factors]
    visit0_columns += [WEIGHT] if BMI in interventions.factors else []
    for column in visit0_columns:
        updates = {
            "name": column.name + VISIT0_SUFFIX,
            "label": f"{column.title} at the first visit",
        }
        # Non-HDL cholesterol may be recognised by its name, so state the lipid type in the copy.
        columns.append(column.model_copy(update=updates | {"cholesterol": column.lipid}))
    required = {column.name for column in list_required_columns(model)}
    return [column for column in columns if column.name not in required]


def format_allowed_values(column: Predictor) -> str:
    """Describe a column's valid values for a user, such as "70 to 210 mmHg" or "yes or no".

    Any hint follows, and then a note such as "male only" if the column applies to one sex.
    """
    if column.range:
        range_text = "{:g} to {:g}".format(*column.range)
        number_text = f"{range_text} {column.unit}" if column.unit else range_text
    else:
        number_text = f"a number of {column.unit}" if column.unit else "a number"
    values = {
        "number": number_text,
        "flag": "yes or no",
        "category": ", ".join(column.levels),
    }[column.type]
    return "; ".join(filter(None, [values, column.hint, column.only and f"{column.only} only"]))


def read_prediction_input(
    model: StudyModel,
    source: TableOrPath,
    scenarios: Sequence[Scenario],
    fill_missing: bool,
) -> PredictionInput:
    """Read and validate the columns that `model` and `scenarios` need.

    - BMI is derived from height and weight where possible.
    - With `fill_missing`, missing values are imputed with the model's stored means and modes.
    - If `source` has first-visit (`_visit0`) columns, its rows are follow-up visits. The Cox model
      then uses the first-visit risk factors, and changes since then are applied as causal effects.
    """
    interventions = build_null_scenario(model).interventions
    required = list_required_columns(model)
    optional = list_optional_columns(model)
    columns = {column.name: column for column in (*required, *optional)}
    # An intervention's `unless` column flags people who are already treated. Read that column only
    # if a scenario uses the intervention.
    treatment_columns = [
        interventions.named[name].unless for scenario in scenarios for name in scenario.amounts
    ]
    all_treatment_columns = {intervention.unless for intervention in interventions.named.values()}
    for unused_column in all_treatment_columns.difference(treatment_columns):
        if unused_column in columns and columns[unused_column] in optional:
            del columns[unused_column]
    imputable = list_imputable_columns(model) if fill_missing else []
    imputable += [name + VISIT0_SUFFIX for name in imputable if name in interventions.factors]
    # These may be empty, because a person needs only BMI, or only height and weight.
    body_size_columns = {
        BMI,
        BMI + VISIT0_SUFFIX,
        HEIGHT.name,
        WEIGHT.name,
        WEIGHT.name + VISIT0_SUFFIX,
    }
    # However, height or weight is required if it is itself a predictor.
    body_size_columns -= {column.name for column in required if column.name != BMI}
    table = read_table(
        source,
        list(columns.values()),
        optional={BMI, *(column.name for column in optional)},
        nullable={*body_size_columns, *imputable},
    )
    _check_column_names(
        table, [model.calendar.variable if model.calendar else None, *treatment_columns]
    )
    values = table.values
    is_follow_up = any(name.endswith(VISIT0_SUFFIX) for name in values)
    notes = []
    for suffix in ("", VISIT0_SUFFIX) if is_follow_up else ("",):
        if BMI + suffix in columns and can_derive_bmi(model):
            notes += _derive_bmi(table, columns[BMI + suffix], suffix)
    # These columns were optional in `source`, but must be present now that BMI has been derived.
    mandatory_names = [BMI] if BMI in columns else []
    mandatory_names += (
        [name + VISIT0_SUFFIX for name in interventions.factors] if is_follow_up else []
    )
    mandatory_names += [HEIGHT.name] if any(scenario.needs_height for scenario in scenarios) else []
    raise_if_errors(
        [
            error
            for name in mandatory_names
            for error in table.source.list_missing_column_errors([name])
            if name not in values
        ]
    )

    imputed_masks = {
        name: is_missing.to_numpy() for name, is_missing in values.filter(imputable).isna().items()
    }
    imputed_masks = {
        name: is_missing for name, is_missing in imputed_masks.items() if is_missing.any()
    }
    _impute_defaults(model, values, list(imputed_masks))
    for name in dict.fromkeys([*mandatory_names, *imputed_masks]):
        table.raise_for_rows(name, EMPTY_CELL_MESSAGE, values[name].isna().to_numpy())
    visit0_values = {
        name: values[name + VISIT0_SUFFIX if is_follow_up else name]
        for name in interventions.factors
    }
    factors = _build_factor_values(model, values, visit0_values, treatment_columns)
    # A categorical factor (one with `steps`) cannot return to its first level, index 0. For
    # example, a former smoker cannot become a never-smoker.
    for name, factor in interventions.factors.items():
        if factor.steps:
            message = (
                f"is {factor.levels[0]}, but was not at the first visit; nobody returns to that"
            )
            table.raise_for_rows(
                name, message, (factors.current[name] == 0) & (factors.visit0[name] > 0)
            )
    # The Cox model's inputs: first-visit risk factors, and current values of other predictors.
    reference_values = pd.DataFrame({**values, **visit0_values}, copy=False)
    notes += _iter_model_notes(model, table, reference_values, columns)
    return PredictionInput(table, is_follow_up, reference_values, factors, imputed_masks, notes)


def build_cohort_input(model: StudyModel, patients: pd.DataFrame) -> PredictionInput:
    """Wrap a cohort's complete, validated `patients` as prediction input at a first visit."""
    interventions = build_null_scenario(model).interventions  # all that the model supports
    current_values = {name: patients[name] for name in interventions.factors}
    # `unless` names the binary column that marks people who already have that treatment.
    treatment_columns = [intervention.unless for intervention in interventions.named.values()]
    # `PredictionInput` requires a parsed table. `patients` is already valid, so parse only age.
    table = read_table(patients[[AGE]], [Predictor(name=AGE, type="number")])
    return PredictionInput(
        table=table,
        is_follow_up=False,
        reference_values=patients,
        factors=_build_factor_values(model, patients, current_values, treatment_columns),
        imputed_masks={},
        notes=[],
    )


def _build_factor_values(
    model: StudyModel,
    values: pd.DataFrame,
    visit0_values: dict[str, pd.Series],
    treatment_columns: list[str | None],
) -> FactorValues:
    """Collect current and first-visit risk factors, existing treatments and height as arrays."""
    return FactorValues(
        current={name: _encode_factor(model, name, values[name]) for name in visit0_values},
        visit0={name: _encode_factor(model, name, visit0_values[name]) for name in visit0_values},
        already_treated={
            column: values[column].to_numpy() == 1
            for column in treatment_columns
            if column and column in values
        },
        height_cm=values[HEIGHT.name].to_numpy() if HEIGHT.name in values else None,
    )


def _encode_factor(model: StudyModel, name: str, values: pd.Series) -> np.ndarray:
    """Return level indices for a categorical risk factor, and the values for a continuous one."""
    factor = model.interventions.factors[name]
    return encode_levels(factor, values) if factor.steps else values.to_numpy()


def _check_column_names(table: InputTable, optional: Sequence[str | None]) -> None:
    """Reject likely misspellings of `optional` columns, which would silently change the risk.

    An unused header is a likely misspelling of an absent column if their similarity is 0.85 or more
    on difflib's scale of 0 to 1.
    """
    unused_headers = {
        normalize_header(name): name for name in table.source.columns if name not in table.values
    }
    for name in optional:
        if name and name not in table.values:
            for match in get_close_matches(
                normalize_header(name), unused_headers, n=1, cutoff=0.85
            ):
                raise InputError(
                    f"{table.source.name}: is column {unused_headers[match]!r} meant to be {name}? "
                    "Rename it to that, or to a less similar name"
                )


def _derive_bmi(table: InputTable, column: Predictor, suffix: str) -> list[tuple[str, BoolArray]]:
    """Fill missing BMI in `table` from height and weight, and return (note, row mask) pairs.

    `column` is the BMI predictor. `suffix` is "" for current values, or the first-visit suffix.
    """
    values = table.values
    if (weight := values.get(WEIGHT.name + suffix)) is None:
        return []
    derived = weight / (values.get(HEIGHT.name, np.nan) / 100) ** 2
    all_missing = derived * np.nan
    reported = values.get(column.name, all_missing)
    if HEIGHT.name in values:
        values[column.name] = reported.fillna(derived)
    if column.range:
        out_of_range = (
            reported.isna() & derived.notna() & ~derived.between(*column.range)
        ).to_numpy()
        # Quote the first invalid BMI. Nothing is raised if no row is `out_of_range`.
        bmi = derived.iloc[out_of_range.argmax()]
        message = f"gives a BMI of {bmi:.1f}, which {format_range_error(column, bmi)}"
        table.raise_for_rows(WEIGHT.name + suffix, message, out_of_range)
    is_discrepant = (abs(reported - derived) > BMI_TOLERANCE).to_numpy()
    is_weight_unused = (weight.notna() & reported.isna() & derived.isna()).to_numpy()
    return [
        ("The BMI given is used, though height and weight give another", is_discrepant),
        ("The weight is not used, as there is no height to give a BMI", is_weight_unused),
    ]


def list_imputable_columns(model: StudyModel) -> list[str]:
    """Return the predictors for which the model stores means or modes to impute missing values.

    `model` has one Cox equation per patient group, such as each sex. `equation.typical` has the
    group's means and modes by age. Age and the grouping variables are needed to look these up, so
    they cannot be imputed.
    """
    equations = model.equations.values()
    return [
        column.name
        for column in list_required_columns(model)
        if column.name != AGE
        and any(column.name in equation.typical.values for equation in equations)
        and not any(column.name in equation.group for equation in equations)
    ]


def _impute_defaults(model: StudyModel, values: pd.DataFrame, names: list[str]) -> None:
    """Impute the columns `names` of `values` in place with the model's means and modes.

    A risk factor observed at only one of the first and current visits is copied to the other,
    because imputing a mean would imply that it had changed between them.
    """

    def fill_from(source: str, name: str) -> None:
        """Fill the missing values of the column `name` from the column `source`."""
        values[name] = values[name].mask(values[name].isna(), values[source].array)

    current_names = [name for name in names if not name.endswith(VISIT0_SUFFIX)]
    for name in current_names:
        if name + VISIT0_SUFFIX in values:
            fill_from(name + VISIT0_SUFFIX, name)
    if current_names:
        # Each patient group, such as women, has its own age-specific means and modes (`typical`).
        for equation, rows in model.iter_groups(values):
            completed = equation.typical.fill_missing(values.filter([AGE, *current_names])[rows])
            for name in current_names:
                values.loc[rows, name] = completed[name].array
    # Copy current values, now complete, to any missing first-visit values.
    for name in names:
        if name.endswith(VISIT0_SUFFIX):
            fill_from(name.removesuffix(VISIT0_SUFFIX), name)


def _check_extrapolation(
    equation: Equation,
    table: InputTable,
    people: pd.DataFrame,
    in_group: BoolArray,
    column: Predictor,
) -> tuple[str, BoolArray]:
    """Return a note and row mask for values of `column` outside the development data's range.

    `in_group` selects the people to whom `equation` applies, such as women. `equation.spans` has
    each variable's range. A first-visit column, such as `sbp_visit0`, uses the range of `sbp`.

    Raise `InputError` if clamping a value to that range would change the linear predictor by more
    than `MAX_EXTRAPOLATION`.
    """
    name = column.name if column.name in equation.spans else column.name.removesuffix(VISIT0_SUFFIX)
    observed_range = equation.spans[name]
    column_values = table.values[column.name]
    out_of_range = in_group & ~column_values.between(*observed_range).to_numpy()
    outside_values = column_values.to_numpy()[out_of_range]
    is_extreme = np.zeros(len(people), dtype=bool)
    extrapolated_predictor, clamped_predictor = (
        equation.compute_linear_predictor(people[out_of_range].assign(**{name: values}))
        for values in (outside_values, outside_values.clip(*observed_range))
    )
    is_extreme[out_of_range] = (
        np.abs(extrapolated_predictor - clamped_predictor) > MAX_EXTRAPOLATION
    )
    range_text = "outside {:g} to {:g}, where the model's patients lay".format(*observed_range)
    table.raise_for_rows(column.name, f"is far {range_text}", is_extreme)
    return f"{column.title} is {range_text}, so the risk is an extrapolation", out_of_range


def _iter_model_notes(
    model: StudyModel, table: InputTable, people: pd.DataFrame, columns: dict[str, Predictor]
) -> Iterator[tuple[str, BoolArray]]:
    """Yield (note, row mask) for each limitation of the model that affects some of `people`.

    - Calendar time is later than in the development data.
    - Disclosure control withholds the risk or its confidence interval.
    - A value is outside the range of the development data (`spans`).
    - A warning from model fitting (`caveats`) applies.

    Raise `InputError` for a calendar time before its origin, or a value far outside its range.
    """
    if (calendar := model.calendar) and calendar.variable in people:
        time = people[calendar.variable].to_numpy()
        if calendar.origin:
            table.raise_for_rows(calendar.variable, f"is before day 0, {calendar.origin}", time < 0)
        note = f"{calendar.variable} is held at {calendar.last:g}, where the model's data end"
        yield note, time > calendar.last
    yield from model.list_withheld_rows(people)
    yield NO_INTERVAL_NOTE, model.select_without_interval(people)
    for equation, rows in model.iter_groups(people):
        # Check both the current value and, if supplied, the value at the first visit.
        for variable in equation.spans:
            for name in (variable, variable + VISIT0_SUFFIX):
                if name in table.values:
                    inputs = model.clip_calendar_time(people)
                    yield _check_extrapolation(equation, table, inputs, rows, columns[name])
        for caveat in equation.caveats:
            yield caveat.text, rows & caveat.select_affected_rows(people)
