"""A Cox model with constant baseline hazards and closed-form risks, and example inputs."""

import math

from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.equation import DefaultImputer, ModelWarning
from chariot.models.study_model import CalendarTime, ModelProvenance, StudyModel
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.study.loading import load_study

STUDY = load_study()

COEFFICIENTS = {
    "age": 0.06,
    "caltime": -0.0001,
    "sbp": 0.01,
    "bmi": 0.02,
    "nonhdl": 0.15,
    "smokingex": 0.2,
    "smokingcurrent": 0.6,
    "af": 0.5,
}
CENTRE = 6.0
YEARLY_HAZARD = {"female": 0.01, "male": 0.015}
LAST_DAY = 5000

PERSON = {
    "sex": "female",
    "age": 60,
    "sbp": 150,
    "bmi": 30,
    "nonhdl": 5,
    "smoking": "current",
    "af": 0,
    "sle": 0,
}
# Both values are below the lower limits (`floor`) under which a reduction has no effect.
PERSON_AT_FLOORS = PERSON | {"sbp": 110, "nonhdl": 2.2}
FIRST_VISIT_VALUES = {
    f"{name}_visit0": PERSON[name] for name in ("sbp", "bmi", "nonhdl", "smoking")
}

# The published odds ratios, repeated here so that the tests also check the default configuration.
SBP_OR = 1.02655660885
BMI_OR = 1.02368898199
NONHDL_OR = 1.23088891104
STOP_SMOKING_OR = 0.8511499
START_SMOKING_OR = 1.496817


def build_small_model(excluded=(), synthetic=True):
    """Build a sex-specific Cox model from fixed coefficients, without the `excluded` predictors.

    `synthetic` marks the model as fitted to synthetic data. "caltime" is calendar time.
    """
    names = [name for name in ("caltime", *PERSON) if name not in excluded]
    bases = [Basis(variable=name, levels=STUDY.columns[name].levels) for name in names]
    coefficients = {
        term: beta for term, beta in COEFFICIENTS.items() if not term.startswith(excluded)
    }
    spec = ModelSpec(bases=bases, columns=()).select_columns((term,) for term in coefficients)
    lower_triangle_size = len(coefficients) * (len(coefficients) + 1) // 2
    equations = {
        sex: CoxModel(
            group={"sex": sex},
            terms=spec,
            days=(0, 3652),
            fits=[
                CoxParameters(
                    coefficients=list(coefficients.values()),
                    covariance=[0] * lower_triangle_size,
                    centre=CENTRE,
                    hazard=(0, 10 * yearly_hazard),  # cumulative, at 0 and 10 years (`days`)
                )
            ],
            caveats=(
                [ModelWarning(text="Lupus had too few events", variable="sle")]
                if sex == "male"
                else []
            ),
            # Defaults for missing inputs, as (up to age 50, over age 50).
            typical=DefaultImputer(
                age_cuts=(50,),
                values={"sbp": (120, 135 + 5 * (sex == "male")), "smoking": ("never", "ex")},
            ),
        )
        for sex, yearly_hazard in YEARLY_HAZARD.items()
    }
    return StudyModel(
        title="A small model",
        source=ModelProvenance(description="nobody", synthetic=synthetic),
        predictors=[STUDY.columns[name] for name in names],
        calendar=CalendarTime(variable="caltime", last=LAST_DAY, origin="2005-01-01"),
        offsets={},  # no adjustment for treatment changes during follow-up
        interventions=STUDY.interventions,
        equations=equations,
    )


def compute_expected_risk(person, years=10):
    """Return the small model's risk for `person` in closed form, independently of chariot."""
    # Calendar time defaults to the model's last day. Smoking becomes an indicator variable.
    values = {"caltime": LAST_DAY, f"smoking{person['smoking']}": 1} | person
    linear_predictor = sum(beta * values.get(term, 0) for term, beta in COEFFICIENTS.items())
    return 1 - math.exp(-years * YEARLY_HAZARD[person["sex"]] * math.exp(linear_predictor - CENTRE))


def apply_odds_ratio(risk, ratio):
    odds = ratio * risk / (1 - risk)
    return odds / (1 + odds)
