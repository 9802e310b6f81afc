"""Input variables of the published equations. Ranges span all physiologically possible values."""

from chariot.study.cohort import SEX, Predictor


def _define_continuous(name: str, label: str, unit: str, low: float, high: float) -> Predictor:
    """Return a continuous predictor whose valid values are from `low` to `high`."""
    return Predictor(name=name, type="number", label=label, unit=unit, range=(low, high))


AGE = _define_continuous("age", "Age", "years", 1, 120)
SBP = _define_continuous("sbp", "Systolic blood pressure", "mmHg", 50, 300)
BMI = _define_continuous("bmi", "Body mass index", "kg/m²", 10, 100)
EGFR = _define_continuous("egfr", "Estimated glomerular filtration rate", "mL/min/1.73 m²", 1, 250)

# A lipid's two ranges do not overlap, so a value in the wrong unit is always caught.
TC_MGDL = _define_continuous("tc_mgdl", "Total cholesterol", "mg/dL", 40, 1000)
TC_MMOL = _define_continuous("tc_mmol", "Total cholesterol", "mmol/L", 1, 26)
HDL_MGDL = _define_continuous("hdl_mgdl", "HDL cholesterol", "mg/dL", 6, 230)
HDL_MMOL = _define_continuous("hdl_mmol", "HDL cholesterol", "mmol/L", 0.15, 5.95)

SMOKER = Predictor(name="smoker", type="flag", label="Current smoker")
DIABETES = Predictor(name="diabetes", type="flag", label="Diabetes of either type")
BP_TREATED = Predictor(name="bp_treated", type="flag", label="On blood pressure treatment")
STATIN = Predictor(name="statin", type="flag", label="On a statin")

RACE = Predictor(
    name="race",
    type="category",
    label="Race",
    levels=("white", "black", "asian", "hispanic", "other", "unknown"),
)
REGION = Predictor(
    name="region",
    type="category",
    label="European risk region (the UK is low)",
    levels=("low", "moderate", "high", "very_high"),
)

COMMON_INPUTS = (SEX, AGE, SBP, SMOKER, DIABETES)
BY_SEX = {"sex": SEX.levels}
