"""Load a saved `StudyModel` or `LifetimeModel`, or a published score as a model."""

import os
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from chariot.errors import InputError
from chariot.models.lifetime_model import LIFETIME_FORMAT, LifetimeModel
from chariot.models.saving import MAX_FILE_BYTES
from chariot.models.scores.model import ScoreEquation
from chariot.models.study_model import ModelProvenance, StudyModel
from chariot.study.interventions import InterventionsConfig
from chariot.study.loading import format_validation_errors
from chariot.study.step_configs import ExternalValidationConfig

WRONG_TYPE_HINTS = {
    "Results": "; pass its `model` attribute",
    "CoxFit": "; use its `risk()` method",
}


def load_model(path: str | Path) -> StudyModel:
    """Load a model from a JSON file.

    Parameters
    ----------
    path : str or Path
        A ``model.json`` written by ``chariot run``, ``chariot import-model`` or ``model.save``.

    Returns
    -------
    StudyModel
        The model, for `chariot.predict`. It contains no patient rows or identifiers.

    Raises
    ------
    InputError
        If the file cannot be read, is not a model, or is in a newer format.

    Examples
    --------
    The import below is equivalent to ``chariot import-model equation.yaml model.json``.

    >>> from chariot.models.equation_file import import_equation
    >>> _ = Path("equation.yaml").write_text('''
    ... title: An invented model
    ... outcome: a relapse
    ... predictors: [{name: age, type: number}]
    ... coefficients: {age: 0.05}
    ... centre: 3
    ... baseline_survival: {5: 0.9}
    ... ''')
    >>> import_equation(Path("equation.yaml")).save("model.json")
    >>> model = load_model("model.json")
    >>> model.title, [predictor.name for predictor in model.predictors]
    ('An invented model', ['age'])
    """
    text = _read_model_text(path)
    try:
        record = from_json(text)
    except ValueError as error:
        raise InputError(f"{path} is not a chariot model (Invalid JSON: {error})") from None
    is_lifetime = isinstance(record, dict) and record.get("format") == LIFETIME_FORMAT
    try:
        return (LifetimeModel if is_lifetime else StudyModel).model_validate(record)
    except ValidationError as error:
        if _is_newer_format(error):
            raise InputError(f"{path} is in a newer format; upgrade chariot") from None
        raise InputError(
            f"{path} is not a chariot model ({format_validation_errors(error)[0]})"
        ) from None


def load_file_or_score(source: str | Path, has_column: Callable[[str], bool]) -> StudyModel:
    """Load the model file at `source` or, if there is none, the published score of that name.

    `has_column` tests whether the data have a column, which determines a score's lipid units.
    """
    path = Path(source)
    if path.exists() or path.suffix or len(path.parts) > 1:
        return load_model(path)
    equation = ScoreEquation.from_name(path.name, has_column)
    return StudyModel(
        title=equation.published.title,
        source=ModelProvenance(description=equation.published.citation, synthetic=False),
        predictors=equation.predictors,
        calendar=None,
        offsets={},
        interventions=InterventionsConfig(outcome=equation.endpoint.definition),
        equations={"all": equation},
    )


def load_external_model(study: ExternalValidationConfig) -> StudyModel:
    """Load the model that the setting `external.model` names, to validate it in `study`."""
    return load_file_or_score(str(study.external.model), lambda name: name in study.columns)


def _is_newer_format(error: ValidationError) -> bool:
    """Return whether the validation `error` shows a model file from a later version of chariot.

    Such a file has a valid `format` field, but an integer `version` that is not accepted. An
    unrelated JSON file would have an invalid `format`, or a `version` that is not an integer.
    """
    invalid_inputs = {detail["loc"]: detail["input"] for detail in error.errors()}
    return isinstance(invalid_inputs.get(("version",)), int) and ("format",) not in invalid_inputs


def _read_model_text(source: object) -> str:
    """Return the text of the model file at `source`, rejecting non-paths and oversized files."""
    if not isinstance(source, str | os.PathLike):
        type_name = type(source).__name__
        hint = WRONG_TYPE_HINTS.get(type_name, "")
        raise InputError(f"expected a model or the path of a model file, not {type_name}{hint}")
    path = Path(source)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a model file must be at most {MAX_FILE_BYTES:,} bytes")
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
