"""A study's saved model: versioned JSON that contains no patient rows or identifiers."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd

from chariot.errors import InputError
from chariot.models.equation import SAVE_CONTEXT, Equation, ModelWarning
from chariot.models.estimand import Estimand, RiskType, TreatmentStrategy
from chariot.models.families import AnyEquation
from chariot.models.regression import RegressionEquation
from chariot.models.saving import write_model_file
from chariot.names import WITHHELD_LEVEL
from chariot.stats.arrays import BoolArray, FloatArray
from chariot.stats.formula.cells import CellCondition, ContingencyCell, select_cell_rows
from chariot.study.base import FrozenModel, create_omittable_field
from chariot.study.cohort import Predictor
from chariot.study.exposures import Exposure
from chariot.study.interventions import InterventionsConfig

WITHHELD_RISK_PREFIX = "No risk is given where"  # starts the note about a withheld coefficient


class CalendarTime(FrozenModel):
    """The calendar time predictor, which is capped at its `last` development value."""

    variable: str
    last: float
    origin: str | None = None  # the date of day 0, if known


class ModelProvenance(FrozenModel):
    """The data or publication that a model comes from."""

    description: str
    synthetic: bool
    split_seed: int | None = None
    # Patient ids are not comparable between OMOP databases.
    omop: bool = create_omittable_field(False)
    # Whether the study had `extends: chariot`. None in a file that predates this field.
    extends_chariot: bool | None = create_omittable_field(None)


class StudyModel(FrozenModel):
    """A risk model with one equation per patient group, and intervention effects.

    It predicts risk with no change in treatment; the effects give risk under an intervention.

    Obtain one from `chariot.load_model` or ``Results.model``, and pass it to `chariot.predict` or
    `chariot.validate`.

    Attributes
    ----------
    title : str
        Display name.
    source : ModelProvenance
        The data or publication that the model comes from.
    predictors : tuple of Predictor
        All input variables, including grouping variables such as sex.
    calendar : CalendarTime or None
        The calendar time predictor, if any.
    offsets : dict of str to float
        Fixed log hazard ratios of treatment changes during follow-up.
    exposures : dict of str to Exposure, or None
        Definitions of the time-varying exposures that are not drugs.
    interventions : InterventionsConfig
        Modifiable risk factors, their causal effects and the named interventions.
    equations : dict of str to Equation
        The fitted model of each group.
    estimand : Estimand
        What the predicted risks mean.
    """

    format: Literal["chariot-model"] = "chariot-model"
    version: Literal[1] = 1
    title: str
    source: ModelProvenance
    predictors: tuple[Predictor, ...]
    calendar: CalendarTime | None
    offsets: dict[str, float]
    exposures: dict[str, Exposure] | None = create_omittable_field(None)
    interventions: InterventionsConfig
    equations: Mapping[str, AnyEquation]
    # Set if the equations do not show it, as for an imported Fine-Gray model.
    declared_risk_type: RiskType | None = create_omittable_field(None)

    @property
    def has_horizon(self) -> bool:
        """Whether a risk is for a period of time. The probability of a binary outcome is not."""
        # Only a model of a binary outcome accepts None as its horizon.
        return not self.supports_horizon(None)

    @property
    def last_day(self) -> int:
        """The longest horizon in days that every group's equation covers; 0 if there is none."""
        return min(equation.last_day or 0 for equation in self.equations.values())

    @property
    def age_range(self) -> tuple[int, int] | None:
        """The ages between which the model predicts risk by age, or None if it does not."""
        return None

    @property
    def estimand(self) -> Estimand:
        """What the predicted risks mean: the outcome, competing events and treatment strategy."""
        risk_types = [equation.risk_type for equation in self.equations.values()]
        # In a group with no competing events, net risk equals cumulative incidence.
        risk_type = (
            "cumulative_incidence" if "cumulative_incidence" in risk_types else risk_types[0]
        )
        # `offsets` are fixed log hazard ratios that adjust for treatment changes during follow-up.
        # An adjusted model predicts risk with treatment unchanged from baseline.
        treatment: TreatmentStrategy = "unchanged" if any(self.offsets.values()) else "as_observed"
        return Estimand(self.declared_risk_type or risk_type, self.interventions.outcome, treatment)

    @property
    def regressions(self) -> list[RegressionEquation]:
        """The regressions of all patient groups. A competing risks equation has one per cause."""
        return [model for equation in self.equations.values() for model in equation.regressions]

    @property
    def has_intervals(self) -> bool:
        """Whether every equation stores the variances that confidence intervals need."""
        return all(equation.has_intervals for equation in self.equations.values())

    @property
    def family(self) -> str:
        """The name of the equations' model family, such as "cox" or "logistic"."""
        return next(iter(self.equations.values())).family

    def require_intervals(self) -> None:
        """Raise `InputError`, with the reason, unless the model can give confidence intervals."""
        if self.has_intervals:
            return
        if any(regression.is_penalised for regression in self.regressions):
            raise InputError(
                "confidence intervals are unavailable because model.penalty biases the risks, so "
                "that 95% intervals would cover too rarely; omit interval (--interval), or fit "
                "the model without model.penalty"
            )
        reason = (
            "the model stores no covariances. Imported and recalibrated models never do; refit a "
            "model from chariot 0.1.0 to add them"
            if self.regressions
            else f"the model family {self.family} does not estimate the variance of a risk; omit "
            "interval (--interval)"
        )
        raise InputError(f"confidence intervals are unavailable because {reason}")

    def format_horizons(self) -> str:
        """Describe the horizons that the model can predict at, such as "up to 10 years".

        If patient groups differ, use the equation with the shortest maximum horizon (`last_day`).
        """
        return min(self.equations.values(), key=lambda entry: entry.last_day or 0).format_horizons()

    def __repr__(self) -> str:
        """Summarise the model: its title, estimand, predictors, groups and horizons."""
        details = {
            "Predicts": self.estimand,
            "Predictors": ", ".join(predictor.name for predictor in self.predictors),
            "Groups": ", ".join(self.equations),
            "Horizons": self.has_horizon and self.format_horizons(),
            "Fitted to": self.source.description,
        }
        lines = (f"  {label}: {value}" for label, value in details.items() if value)
        return "\n".join([f"{self.title} ({self.family} model)", *lines])

    __str__ = __repr__

    def iter_groups(self, people: pd.DataFrame) -> Iterator[tuple[Equation, BoolArray]]:
        """Yield the equation and row mask of each group, such as one sex, present in `people`."""
        is_assigned = np.zeros(len(people), dtype=bool)
        for equation in self.equations.values():
            in_group = equation.select_group_rows(people)
            is_assigned |= in_group
            if in_group.any():
                yield equation, in_group
        if not is_assigned.all():
            group_names = [
                " ".join(equation.group.values()) for equation in self.equations.values()
            ]
            raise InputError(f"the model has equations only for {', '.join(group_names)}")

    def remove_offsets(self) -> Self:
        """Return a copy with zero offsets and a warning, for data that record no treatment changes.

        Offsets are fixed log hazard ratios that adjust for starting or stopping treatment during
        follow-up. With no changes recorded, no such adjustment was made when fitting.
        """
        if not any(self.offsets.values()):
            return self
        caveat = ModelWarning(
            text="no changes in treatment were recorded when this model was fitted, so its risks "
            "are under the care that those patients went on to have, and not under unchanged care"
        )
        equations = {
            name: equation.replace_fields(caveats=(*equation.caveats, caveat))
            for name, equation in self.equations.items()
        }
        offsets = dict.fromkeys(self.offsets, 0.0)
        return self.model_copy(update={"offsets": offsets, "equations": equations})

    def describe_withheld(
        self, group: str
    ) -> dict[str, tuple[RegressionEquation, ContingencyCell]]:
        """Return `{explanatory note: (equation, cell)}` for the people who get no predicted risk.

        A cell is a combination of predictor levels. Disclosure control withholds the coefficient
        of a cell with too few events. `group` is a patient group, such as "female".
        """
        predictors = {predictor.name: predictor for predictor in self.predictors}

        def describe_condition(condition: CellCondition) -> str:
            """Describe one condition on a predictor in words, such as "Diabetes is yes".

            A categorical predictor must equal `level`, which is `WITHHELD_LEVEL` if the level is
            too rare to name. A numeric or binary ("flag") predictor must differ from `other_than`.
            """
            predictor = predictors.get(condition.variable)
            title = predictor.title if predictor else condition.variable
            if condition.level == WITHHELD_LEVEL:
                return f"{title} is none of the listed levels"
            if predictor and predictor.type == "flag":
                return f"{title} is {'no' if condition.other_than else 'yes'}"
            return f"{title} is {condition.level or f'not {condition.other_than:g}'}"

        cells_by_note = {}
        for equation in self.equations[group].regressions:
            for cell in equation.withheld:
                conditions = " and ".join(map(describe_condition, cell.conditions))
                note = (
                    f"{WITHHELD_RISK_PREFIX} {conditions}: "
                    "the released model withholds a coefficient that rests on too few events"
                )
                cells_by_note[note] = (equation, cell)
        return cells_by_note

    def list_withheld_rows(self, people: pd.DataFrame) -> Iterator[tuple[str, BoolArray]]:
        """Yield (reason, row mask) for the people who get no predicted risk.

        They are in a cell (combination of predictor levels) whose coefficient is withheld by
        disclosure control, because the cell has too few events.
        """
        people = self.clip_calendar_time(people)
        for group, group_equation in self.equations.items():
            in_group = group_equation.select_group_rows(people)
            for reason, (equation, cell) in self.describe_withheld(group).items():
                if in_group.any():
                    mask = in_group.copy()
                    mask[in_group] = cell.select_rows(equation.terms, people[in_group])
                    yield reason, mask

    def select_without_interval(self, people: pd.DataFrame) -> BoolArray:
        """Return the mask of rows whose confidence interval is withheld by disclosure control.

        Each equation lists in `without_interval` the cells (combinations of predictor levels)
        whose event counts are too small to disclose. The mask selects the people in those cells.
        """
        people = self.clip_calendar_time(people)
        mask = np.zeros(len(people), dtype=bool)
        for group in self.equations:
            for equation in self.equations[group].regressions:
                if equation.without_interval and (rows := equation.select_group_rows(people)).any():
                    cells = equation.without_interval
                    mask[rows] |= select_cell_rows(cells, equation.terms, people[rows])
        return mask

    def get_observed_range(self, name: str) -> tuple[float, float] | None:
        """Return the range of predictor `name` in the development data, or None if not stored.

        Each patient group's equation stores its own (low, high) in `spans`. The result covers them
        all.
        """
        ranges = [
            equation.spans[name] for equation in self.equations.values() if name in equation.spans
        ]
        return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None

    def clip_calendar_time(self, people: pd.DataFrame) -> pd.DataFrame:
        """Return `people` with calendar time capped at its last value in the development data.

        If `people` has no calendar time column, one is added with that last value.
        """
        if self.calendar is None:
            return people
        name = self.calendar.variable
        max_time = self.calendar.last
        return people.assign(
            **{name: people[name].clip(upper=max_time) if name in people else max_time}
        )

    def supports_horizon(self, horizon_days: int | None) -> bool:
        """Return whether every group's equation can predict risk at `horizon_days`."""
        return all(equation.supports_horizon(horizon_days) for equation in self.equations.values())

    def predict_risk(self, data: pd.DataFrame, horizon_days: int | None = 3652) -> FloatArray:
        """Return each row's risk by `horizon_days` (default: 10 years), with no intervention.

        `data` must be complete and coded as in `predictors`. Use `chariot.predict` to parse and
        validate raw input.
        """
        data = self.clip_calendar_time(data)
        risk = np.empty(len(data))
        for equation, rows in self.iter_groups(data):
            risk[rows] = equation.predict_risk(data[rows], horizon_days)
        return risk

    def save(self, path: str | Path) -> None:
        """Write the model as JSON, without applying disclosure control.

        Parameters
        ----------
        path : str or Path
            Output file. An existing file is replaced only if it is empty or a chariot model.

        Raises
        ------
        InputError
            If `path` is a directory or another kind of file.
        """
        write_model_file(self.model_dump_json(context=SAVE_CONTEXT), Path(path))
        # `support` has exact event counts. A release (the disclosure-controlled output of the
        # pipeline) omits them from its model file.
        if any(regression.support for regression in self.regressions):
            logging.getLogger("chariot").warning(
                "The saved model has no disclosure control: it contains exact event times and "
                "small counts. To share a model, use the model.json of a release."
            )
