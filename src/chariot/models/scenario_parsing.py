"""Parse the text of an intervention scenario, such as `statin,weight_loss=5`."""

import re
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from chariot.errors import InputError
from chariot.models.scenarios import Scenario, build_null_scenario
from chariot.models.study_model import StudyModel
from chariot.study.cohort import Predictor
from chariot.study.interventions import InterventionsConfig

MAX_SCENARIO_LENGTH = 1000  # characters
MAX_INTERVENTIONS = 10  # in one scenario: `compute_log_ratios` may try every subset
DELAY_KEYWORD, MAX_DELAY_YEARS = "after", 100  # as in statin,after=10

NO_INTERVENTIONS_MESSAGE = (
    "this model has no interventions. Its study declared no `interventions` and did not say "
    "`extends: chariot`, or it is an imported equation. A --configfile can add some"
)

_PART_PATTERN = re.compile(r"([^=@]*)(?:([=@])(.*))?", re.DOTALL)
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?")


def parse_scenario(text: str, model: StudyModel) -> Scenario:
    """Parse a scenario, whose comma-separated parts have these forms.

    - `statin`: an intervention.
    - `weight_loss=5`: an intervention with an amount.
    - `sbp=-10`: change a risk factor by −10.
    - `sbp@130`: lower a risk factor to 130.
    - `smoking=ex`: set a risk factor's level.
    - `after=10`: start in 10 years.

    Using an intervention is an error if `model` has no predictor for a risk factor that it changes.
    """
    if len(text) > MAX_SCENARIO_LENGTH:
        raise InputError(f"a scenario has at most {MAX_SCENARIO_LENGTH:,} characters")
    if not model.interventions.factors:
        raise InputError(f"scenario {text!r}: {NO_INTERVENTIONS_MESSAGE}")
    scenario = replace(build_null_scenario(model), name=text)
    unavailable = model.interventions.find_unavailable(scenario.predictors)
    parsed_names = set()
    try:
        normalised_text = text.casefold().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
        for part in normalised_text.split(","):
            # `operator` is "=", "@" or empty.
            raw_name, operator, value = _PART_PATTERN.findall(part)[0]
            # "weight loss" and "weight-loss" both become "weight_loss".
            name = re.sub(r"[\s-]+", "_", raw_name.strip())
            if name in unavailable:
                raise InputError(unavailable[name])
            if name in parsed_names:
                raise InputError(f"{name} is given twice; remove one occurrence")
            parsed_names.add(name)
            if name in scenario.interventions.named and operator != "@":
                scenario.amounts[name] = _parse_amount(scenario.interventions, name, value.strip())
            elif name in scenario.interventions.factors:
                _add_factor_change(scenario, scenario.predictors[name], operator, value.strip())
            elif name == DELAY_KEYWORD and operator == "=":
                scenario.delay_years = _parse_delay(model, value.strip())
            else:
                raise InputError(
                    _format_unknown_part(
                        (part if operator == "@" else raw_name).strip(), scenario.interventions
                    )
                )
        _check_consistency(scenario)
    except InputError as error:
        raise InputError(f"scenario {text!r}: {error}") from None
    return scenario


def list_scenario_examples(interventions: InterventionsConfig) -> dict[str, str]:
    """Return example scenario texts, such as `sbp=-N`, each mapped to its description.

    An intervention with an amount is shown with its default (`usual`) amount. A risk factor with
    `steps` is categorical, and can be set to any level but the first.
    """
    examples = {}
    for name, intervention in interventions.named.items():
        if amount := intervention.amount:
            examples[f"{name}={amount.usual:g}"] = f"{intervention.label}, in {amount.unit}"
        else:
            examples[name] = intervention.label
    for name, factor in interventions.factors.items():
        if factor.steps:
            examples[f"{name}={factor.levels[-1]}"] = f"Set to {' or '.join(factor.levels[1:])}"
        else:
            examples[f"{name}=-N"] = f"Lower by N {factor.unit or 'units'}; +N raises"
            examples[f"{name}@N"] = f"Bring down to N {factor.unit or 'units'}"
    return examples


def _format_unknown_part(raw_name: str, interventions: InterventionsConfig) -> str:
    """Return the error message for an unrecognised name in a scenario's text, with suggestions."""
    if not interventions.factors:  # none of the modifiable risk factors is a predictor
        return "this model has no factor that an intervention could change"
    # A bare number suggests a decimal comma: `weight_loss=2,5` has the second part "5".
    if _NUMBER_PATTERN.fullmatch(raw_name):
        return "commas separate the parts of a scenario, so write decimals with a point"
    matches = get_close_matches(raw_name, [*interventions.named, *interventions.factors], n=1)
    hint = f" Did you mean {matches[0]}?" if matches and matches[0] != raw_name else ""
    return f"cannot read {raw_name!r}.{hint} Join any of these with commas: " + ", ".join(
        list_scenario_examples(interventions)
    )


def _parse_number(name: str, value: str) -> float:
    if not _NUMBER_PATTERN.fullmatch(value):
        raise InputError(f"{name} needs a number with no unit, not {value!r}")
    return float(value)


def _parse_delay(model: StudyModel, value: str) -> float:
    """Parse the years until a scenario starts, which only a lifetime model supports."""
    if model.age_range is None:
        raise InputError(f"{DELAY_KEYWORD}= requires a model from `chariot run lifetime`")
    if not 0 <= (years := _parse_number(DELAY_KEYWORD, value)) <= MAX_DELAY_YEARS:
        raise InputError(f"{DELAY_KEYWORD} must be from 0 to {MAX_DELAY_YEARS} years")
    return years


def _parse_amount(interventions: InterventionsConfig, name: str, value: str) -> float:
    """Parse the amount of intervention `name`, such as the 5 kg of `weight_loss=5`.

    It must be from 0 to the maximum, `amount.most`. Return 1 if the intervention takes no amount.
    """
    amount = interventions.named[name].amount
    if amount is None:
        if value:
            raise InputError(f"{name} takes no amount")
        return 1
    if not value or not 0 <= (number := _parse_number(name, value)) <= amount.most:
        raise InputError(
            f"{name} needs an amount from 0 to {amount.most:g} {amount.unit}, "
            f"as in {name}={amount.usual:g}"
        )
    return number


def _add_factor_change(scenario: Scenario, predictor: Predictor, operator: str, value: str) -> None:
    """Validate one change to a risk factor, and add it to `scenario`.

    - `smoking=ex`: a new level. Nobody can return to the first level, such as never smoked.
    - `sbp@130`: a target value, to which a continuous factor is lowered.
    - `sbp=-10`: an additive change in a continuous factor.
    """
    name = predictor.name
    levels = scenario.interventions.factors[name].levels
    if levels:
        allowed = {level.casefold(): level for level in levels[1:]}
        if value not in allowed:
            reason = f"; nobody returns to {levels[0]}" if value == levels[0].casefold() else ""
            raise InputError(f"{name} can become {' or '.join(levels[1:])}{reason}")
        scenario.levels[name] = allowed[value]
        return
    if not value:
        raise InputError(f"write {name}=-N for a fall of N, or {name}@N for a target of N")
    number = _parse_number(name, value)
    low, high = predictor.range or (-np.inf, np.inf)
    unit = f" {predictor.unit}" if predictor.unit else ""
    if operator == "@":
        if not low <= number <= high:
            raise InputError(f"a target for {name} must be between {low:g} and {high:g}{unit}")
        scenario.targets[name] = number
    elif value[0] not in "+-" and number >= max(low, (high - low) / 10):
        # The user probably wrote sbp=130 for sbp@130: the number has no sign, reaches the lowest
        # valid value, and is large for a change (at least a tenth of the valid range).
        raise InputError(
            f"{name}={value} looks like a value, but = states a change: write {name}@{value} for "
            f"a target, {name}=-{value} for a fall or {name}=+{value} for a rise"
        )
    elif abs(number) > high - low:
        raise InputError(f"{name} cannot change by more than {high - low:g}{unit}; check the unit")
    else:
        scenario.changes[name] = number


def _check_consistency(scenario: Scenario) -> None:
    """Reject a scenario with only a delay, too many interventions, or conflicting changes.

    An intervention may move a categorical risk factor between levels, as from smoker to ex-smoker.
    This conflicts with setting that factor's level directly, as in `smoking=ex`. It also conflicts
    with an intervention that moves the same people to a different level.
    """
    # `amounts` has the named interventions, such as statin. The other three change risk factors
    # directly: by a difference, to a level, or to a target value.
    has_change = scenario.amounts or scenario.changes or scenario.levels or scenario.targets
    if not has_change:
        raise InputError(
            f"name the intervention that begins after the delay, as in "
            f"NAME,{DELAY_KEYWORD}={scenario.delay_years:g}"
        )
    if len(scenario.amounts) > MAX_INTERVENTIONS:
        raise InputError(f"at most {MAX_INTERVENTIONS} interventions can be combined")
    destinations: dict[tuple[str, str], str] = {}
    for name in scenario.amounts:
        for factor_name, (from_level, to_level) in scenario.interventions.named[name].moves.items():
            first_destination = destinations.setdefault((factor_name, from_level), to_level)
            if factor_name in scenario.levels or to_level != first_destination:
                raise InputError(
                    f"{name} and another part of the scenario both set {factor_name}; remove one"
                )
