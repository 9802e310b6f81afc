"""Form actions triggered by the calculator's buttons."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from pydantic import ValidationError

from chariot.app.fields import FormData
from chariot.app.form import CalculatorForm
from chariot.app.submission import PersonInput, build_identity_fields
from chariot.study.base import FrozenModel


class SavedVisit(FrozenModel):
    """The schema of the visit file that `calculator.js` saves."""

    format: Literal["chariot-visit"]
    version: Literal[1]
    saved: date
    fields: FormData


@dataclass(frozen=True)
class FormState:
    """The form's values after an action, with a notice and the outcome of loading a visit."""

    form_data: FormData
    notice: str = ""
    is_rejected: bool = False
    is_loaded: bool = False


def format_date(day: date) -> str:
    return f"{day.day} {day:%B %Y}"


def apply_action(form: CalculatorForm, submitted: FormData) -> FormState:
    """Apply the action of the button that was pressed, if any, and return the new form state.

    The less obvious actions are:

    - "checked": accept values that were entered for another model.
    - "follow-up": start a follow-up visit, storing sex, age and height to check the identity.
    - "same-person": override a failed identity check.
    """
    form_data = dict(submitted)
    action = form_data.pop("page-action", None)
    visit_json = form_data.pop("visit-file", "")
    match action:
        case "new":
            return FormState(form.build_defaults(), "The form was cleared for a new patient.")
        case "example":
            return FormState(form.build_example(), "An invented person was filled in.")
        case "load":
            return _load_visit(form, form_data, visit_json)
        case "checked":
            form_data["model-id"] = form.model_id
        case "same-person":
            form_data |= build_identity_fields(form, PersonInput(form, form_data))
        case "follow-up":
            identity = build_identity_fields(form, PersonInput(form, form_data))
            notice = "The first visit is remembered. Bring the form up to today, age included."
            return FormState(
                _normalize_form_data(form, form.build_follow_up(form_data) | identity), notice
            )
    return FormState(_normalize_form_data(form, form_data))


def _load_visit(form: CalculatorForm, form_data: FormData, visit_json: str) -> FormState:
    """Fill the form from an uploaded visit file, or keep `form_data` if `visit_json` is invalid."""
    try:
        visit = SavedVisit.model_validate_json(visit_json)
    except ValidationError:
        notice = "That file is not a visit that this calculator saved. Nothing has changed."
        return FormState(_normalize_form_data(form, form_data), notice, is_rejected=True)
    # Drop empty fields, as the parsing of an ordinary form submission does.
    fields = {name: text.strip() for name, text in visit.fields.items() if text}
    fields["saved-on"] = format_date(visit.saved)
    notice = f"The visit saved on {fields['saved-on']} was loaded."
    return FormState(_normalize_form_data(form, fields), notice, is_loaded=True)


def _normalize_form_data(form: CalculatorForm, form_data: FormData) -> FormData:
    """Drop unchecked checkboxes, and values that are incompatible with the current model."""
    # A checkbox is rendered as checked whenever its name is present, even with the value "0".
    flags = {name for name, column in form.columns.items() if column.type == "flag"}
    form_data = {name: text for name, text in form_data.items() if name not in flags or text == "1"}
    return (
        form.drop_incompatible_values(form_data)
        if form.is_for_another_model(form_data)
        else form_data
    )
