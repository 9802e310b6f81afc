"""Predict current risk and risk under intervention scenarios for a table of people."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from chariot.cohort.inputs.table import join_row_notes
from chariot.errors import InputError
from chariot.io.formats import TableOrPath
from chariot.models.cause_specific import CauseSpecificModel
from chariot.models.cause_specific_prediction import CauseSpecificPrediction, LifetimePrediction
from chariot.models.horizons import Horizons, is_horizon_list, parse_horizons
from chariot.models.lifetime_model import LifetimeModel
from chariot.models.loading import load_model
from chariot.models.prediction_input import (
    VISIT0_SUFFIX,
    PredictionInput,
    list_required_columns,
    read_prediction_input,
)
from chariot.models.scenario_parsing import parse_scenario
from chariot.models.scenario_prediction import PredictionByAge, ScenarioPrediction
from chariot.models.scenarios import Scenario
from chariot.models.study_model import StudyModel
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.study.base import merge_config, to_horizon_days
from chariot.study.cohort import AGE
from chariot.study.horizons import format_horizon
from chariot.study.interventions import InterventionsConfig
from chariot.study.loading import parse_section

DEFAULT_HORIZON_YEARS = 10
MAX_SCENARIOS = 200

MAX_ROWS_LISTED = 5

RESEARCH_ONLY_NOTICE = "For research only. This is not a medical device."
SYNTHETIC_NOTICE = "This model was fitted to synthetic data. Its risks describe nobody"

logger = logging.getLogger("chariot")


class ScenarioOutOfRangeError(InputError):
    """A scenario moves a predictor outside the model's range for every person."""

    def __init__(self, scenario: str, reason: str) -> None:
        super().__init__(scenario, reason)
        self.scenario = scenario
        self.detail = f"{reason}; choose a smaller change"

    def __str__(self) -> str:
        return f"scenario {self.scenario!r} {self.detail}"


def predict_scenarios(
    model: StudyModel,
    people: TableOrPath,
    scenarios: Iterable[str] = (),
    years: Horizons | None = None,
    fill_missing: bool = False,
    to_age: float | None = None,
) -> list[ScenarioPrediction]:
    """Validate the arguments, and return one prediction per horizon, to be computed on demand.

    A scenario is text that describes an intervention, such as "statin" or "weight_loss=5".
    """
    is_collection = isinstance(scenarios, Iterable) and not isinstance(scenarios, str)
    requested = list(scenarios) if is_collection else [scenarios]
    if not all(isinstance(entry, str) for entry in requested):
        raise InputError(
            'scenarios must be strings, such as "statin"; pass a horizon by keyword, as in years=5'
        )
    texts = [str(entry) for entry in dict.fromkeys(requested)]
    if len(texts) > MAX_SCENARIOS:
        raise InputError(f"at most {MAX_SCENARIOS} scenarios can be compared at once")
    parsed_scenarios = [parse_scenario(text, model) for text in texts]
    horizons = _resolve_horizons(model, years, to_age)
    inputs = read_prediction_input(model, people, parsed_scenarios, fill_missing)
    for scenario in parsed_scenarios:
        # Reject a scenario that moves a risk factor outside the model's range for every person.
        # `out_of_range` maps each reason to a mask of the people to whom it applies.
        out_of_range = dict(scenario.iter_range_violations(inputs.factors))
        if out_of_range and np.any(list(out_of_range.values()), axis=0).all():
            reason = next(text for text, rows in out_of_range.items() if rows.any())
            raise ScenarioOutOfRangeError(scenario.name, reason)
    return [
        _create_prediction(model, inputs, parsed_scenarios, horizon, to_age) for horizon in horizons
    ]


def _create_prediction(
    model: StudyModel,
    inputs: PredictionInput,
    scenarios: list[Scenario],
    years: float | None,
    to_age: float | None,
) -> ScenarioPrediction:
    """Return the prediction at one horizon.

    Interventions act on the hazards of a cause-specific model, and on the risks of any other.
    """
    if isinstance(model, LifetimeModel):
        result = LifetimePrediction(model, inputs, scenarios, years, to_age)
        for message, rows in result.iter_age_errors():
            inputs.table.raise_for_rows(AGE, message, rows)
        return result
    if all(isinstance(equation, CauseSpecificModel) for equation in model.equations.values()):
        return CauseSpecificPrediction(model, inputs, scenarios, years)
    return ScenarioPrediction(model, inputs, scenarios, years)


def _resolve_horizons(
    model: StudyModel, years: Horizons | None, to_age: float | None
) -> Sequence[float | None]:
    """Return the horizons in years, or raise `InputError` if `model` does not cover one.

    The result is `[None]` for a model with no horizon, and for risk up to the age `to_age`.
    """
    if to_age is not None:
        if years is not None:
            raise InputError("give either years (--years) or to_age (--to-age), not both")
        _require_horizon_age(model, to_age)
        return [None]
    if not model.has_horizon:
        if years is not None:
            raise InputError(
                f"the model predicts a binary outcome, so it has no horizon; "
                f"omit years (--years), which is {years!r}"
            )
        return [None]
    horizons = parse_horizons(DEFAULT_HORIZON_YEARS if years is None else years)
    for horizon in horizons:
        days = to_horizon_days(horizon)
        if not any(equation.supports_horizon(days) for equation in model.equations.values()):
            raise InputError(
                f"the model covers {model.format_horizons()}, not {format_horizon(horizon)}; "
                "choose the horizon with --years, or `years` in Python or JSON"
            )
    return horizons


def _require_horizon_age(model: StudyModel, to_age: float) -> None:
    """Raise `InputError` unless `model` predicts risk by age, and some group reaches `to_age`."""
    if not isinstance(to_age, Real):
        raise InputError(f"to_age must be one number, not {type(to_age).__name__}")
    if not isinstance(model, LifetimeModel):
        raise InputError("to_age (--to-age) requires a lifetime model, from `chariot run lifetime`")
    if not 0 < to_age <= max(equation.age_range[1] for equation in model.equations.values()):
        raise InputError(f"the model covers {model.format_horizons()}, not {to_age:g}")


def predict(
    model: StudyModel | str | Path,
    people: TableOrPath,
    scenarios: Iterable[str] = (),
    *,
    years: Horizons | None = None,
    to_age: float | None = None,
    interval: bool = False,
    fill_missing: bool = False,
    notes: bool = False,
) -> pd.DataFrame:
    """Predict each person's current risk and their risk under each intervention scenario.

    Parameters
    ----------
    model : StudyModel, str or Path
        A model, such as one from `load_model`, or the path of a model file.
    people : DataFrame, mapping, str or Path
        Predictor values: a data frame, a CSV or Parquet file, or one person as a mapping from
        column to value. With first-visit columns such as ``sbp_visit0``, each row is a follow-up
        visit.
    scenarios : iterable of str, optional
        Such as ``statin``, ``weight_loss=5``, ``sbp@130`` or ``smoking=ex,bmi=-3.7``. With a
        lifetime model, ``statin,after=10`` starts the intervention in ten years.
    years : float, str or list of these, optional
        Prediction horizon: a number of years, or text with a unit, such as ``"30 days"``. The
        default is 10 years. The model must cover it; no other horizon is substituted. A list gives
        one row per person and horizon, with the column ``years``. A logistic model takes none.
    to_age : float, optional
        For a lifetime model, the age at the horizon, instead of `years`. Adds the expected
        event-free years up to that age: ``years_free``, and ``S years_free`` for each scenario S.
    interval : bool, default False
        Add 95% confidence limits: ``risk_lower``, ``risk_upper``, ``S_lower`` and ``S_upper``.
    fill_missing : bool, default False
        Impute missing values with the model's stored means or modes, and list the imputed
        variables in the column ``filled``.
    notes : bool, default False
        Add the column ``notes`` with each row's warnings. A summary is logged in either case.

    Returns
    -------
    DataFrame
        One row per person, in input order: ``patid`` if given, ``risk`` (from 0 to 1), one column
        per scenario and, at a follow-up visit, ``risk_without_change`` (the risk had the risk
        factors kept their first-visit values). A risk is NaN, with a note, if it needs a
        coefficient that statistical disclosure control removed from the model file.
        ``attrs["estimand"]`` is text that states what ``risk`` means, and is also logged.

    Raises
    ------
    InputError
        If a value is missing or out of range, or the model has no such horizon or scenario.

    Examples
    --------
    The import below is equivalent to ``chariot import-model equation.yaml model.json``.

    >>> from chariot.models.equation_file import import_equation
    >>> _ = Path("equation.yaml").write_text('''
    ... title: An invented model
    ... outcome: a relapse
    ... predictors: [{name: age, type: number}, {name: smoker, type: flag}]
    ... coefficients: {I(age - 60): 0.05, smoker: 0.4}
    ... centre: 0
    ... baseline_survival: {5: 0.9}
    ... ''')
    >>> import_equation(Path("equation.yaml")).save("model.json")
    >>> people = pd.DataFrame({"age": [60, 70], "smoker": ["no", "yes"]})
    >>> predict("model.json", people, years=5).risk.round(3).tolist()
    [0.1, 0.228]
    """
    model = model if isinstance(model, StudyModel) else load_model(model)
    if interval:
        model.require_intervals()
    results = predict_scenarios(model, people, scenarios, years, fill_missing, to_age)
    return build_prediction_table(
        results,
        with_years=is_horizon_list(years),
        with_interval=interval,
        with_filled=fill_missing,
        with_notes=notes,
    )


def override_interventions(model: StudyModel, overrides: Mapping[str, Any]) -> StudyModel:
    """Return a copy of `model` with `overrides` merged into its `interventions` configuration."""
    config = merge_config(model.interventions.model_dump(), overrides)
    interventions = parse_section(InterventionsConfig, config, "interventions")
    return model.replace_fields(interventions=interventions)


def build_example_people(model: StudyModel) -> list[dict[str, Any]]:
    """Return the predictor values of the model's example person at each visit, for `predict`.

    Values carry forward between visits, and binary predictors (type "flag") default to 0. Later
    visits also get the first visit's modifiable risk factors, in columns such as `sbp_visit0`.
    """
    visits: list[dict[str, Any]] = []
    person: dict[str, Any] = {
        column.name: 0 for column in list_required_columns(model) if column.type == "flag"
    }
    for visit in model.interventions.example:
        first_visit = visits[0] if visits else {}
        visit0_values = {
            name + VISIT0_SUFFIX: first_visit[name]
            for name in model.interventions.factors
            if name in first_visit
        }
        person = person | visit.person | visit0_values
        visits.append(person)
    return visits


def build_prediction_table(
    results: Sequence[ScenarioPrediction],
    *,
    with_years: bool,
    with_interval: bool,
    with_filled: bool,
    with_notes: bool,
) -> pd.DataFrame:
    """Build a table with one row per person and horizon, and log its estimand and notes.

    `results` has one prediction per horizon, for the same people. Each option adds columns:

    - `with_years`: the horizon.
    - `with_interval`: the 95% confidence limits.
    - `with_filled`: the names of the person's imputed variables.
    - `with_notes`: the notes that apply to the row.
    """
    people = results[0].people
    person_count = len(people.reference_values)  # predictor values, one row per person
    all_note_masks: dict[str, BoolArray] = {}  # the people to whom a note applies at any horizon
    tables = []
    for result in results:
        columns: dict[str, Any] = (
            {} if people.table.ids is None else {"patid": people.table.ids.array}
        )
        if with_years:
            columns["years"] = result.years
        columns.update(_iter_risk_columns(result, with_interval))
        if with_filled:
            columns["filled"] = join_row_notes(people.imputed_masks, " ", person_count)
        note_masks = _collect_note_masks(result)
        if with_notes:
            columns["notes"] = join_row_notes(note_masks, " | ", person_count)
        all_note_masks |= {
            text: all_note_masks.get(text, False) | rows for text, rows in note_masks.items()
        }
        tables.append(pd.DataFrame(columns, index=people.reference_values.index))
    # Concatenation orders the rows by horizon. Reorder them so that each person's are together.
    person_indices = np.tile(np.arange(person_count), len(results))
    table = pd.concat(tables).take(np.argsort(person_indices, kind="stable"))
    # Text, because pandas stores `attrs` as JSON when it writes a Parquet file.
    table.attrs["estimand"] = str(results[0].model.estimand)
    logger.warning("Note: `risk` is the %s.", table.attrs["estimand"])
    for text, rows in all_note_masks.items():
        logger.warning(
            "Note: %s%s.", text.rstrip("."), _format_row_numbers(people.table.rows, rows)
        )
    return table


def _iter_risk_columns(
    result: ScenarioPrediction, with_interval: bool
) -> Iterator[tuple[str, FloatArray]]:
    """Yield (column name, values) for the current risk and the risk under each intervention.

    If the horizon is an age rather than a number of `years`, also yield the expected event-free
    years. At a follow-up visit, also yield the risk had no risk factor changed since the first
    visit.
    """
    for scenario in (result.current_scenario, *result.scenarios):
        name = "risk" if scenario.is_current else scenario.name
        yield name, result.predict_risk(scenario)
        if with_interval:
            lower, upper = result.compute_interval(scenario)
            yield from {f"{name}_lower": lower, f"{name}_upper": upper}.items()
        if isinstance(result, PredictionByAge) and result.years is None:
            # The current scenario's name is empty, so `lstrip` removes the leading space.
            yield f"{scenario.name} years_free".lstrip(), result.predict_years_free(scenario)
    if result.people.is_follow_up:
        yield "risk_without_change", result.risk_without_change


def _collect_note_masks(result: ScenarioPrediction) -> dict[str, BoolArray]:
    """Return the text of each note on `result`, with the mask of the people to whom it applies."""
    masks = {}
    if result.model.source.synthetic:
        masks[SYNTHETIC_NOTICE] = np.ones(len(result.inputs), bool)
    for scenario in (result.current_scenario, *result.scenarios):
        for text, rows in result.iter_notes(scenario):
            key = text if scenario.is_current else f"{scenario.name}: {text}"
            masks[key] = masks.get(key, False) | rows
    return masks


def _format_row_numbers(row_numbers: np.ndarray, mask: BoolArray) -> str:
    """Format the rows where `mask` is true, as " (rows 1, 2)". Return "" if that is every row."""
    if mask.all():
        return ""
    row_count = mask.sum()
    listing = ", ".join(map(str, row_numbers[mask][:MAX_ROWS_LISTED]))
    suffix = f" and {row_count - MAX_ROWS_LISTED:,} more" if row_count > MAX_ROWS_LISTED else ""
    return f" ({'row' if row_count == 1 else 'rows'} {listing}{suffix})"
