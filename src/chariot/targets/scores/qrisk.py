"""Export of QRISK3 inputs, coded for the R package QRISK3. The equation itself is not included."""

from pathlib import Path

import numpy as np
import pandas as pd

from chariot.analyses.group import GroupData
from chariot.cohort.patients import Cohort
from chariot.io.csv_writer import write_csv
from chariot.models.scores.inputs import MissingScoreInputError
from chariot.study.step_configs import FitConfig
from chariot.targets.scores.inputs import build_score_inputs
from chariot.targets.scores.settings import ScoresConfig

EXTRA_COLUMNS = ("patid", "smoking5", "sbp_sd")

ETHNICITIES = (
    *("white", "indian", "pakistani", "bangladeshi", "other asian", "black caribbean"),
    *("black african", "chinese", "other ethnic"),
)
# Zero-based codes, as in ClinRisk and `scores.current_smoking`. The R package's are one-based.
SMOKING_CODES = {"light": 2, "moderate": 3, "heavy": 4}
HEIGHT_CM = 170  # arbitrary: each patient's weight is derived from this and their BMI
# Townsend scores by vigintile in the 2001 census. IMD vigintiles only approximate these.
TOWNSEND_SCORES = (
    *(-4.77, -4.16, -3.76, -3.41, -3.08, -2.74, -2.38, -1.98, -1.56, -1.08),
    *(-0.54, -0.03, 0.62, 1.30, 2.03, 2.83, 3.71, 4.71, 6.00, 8.02),
)
BINARY_PREDICTORS = {
    "family_history": "fhcvd",
    "ckd": "ckd",
    "corticosteroids": "corticosteroids",
    "erectile_dysfunction": "impotence",
    "atrial_fibrillation": "af",
    "atypical_antipsychotic": "antipsychotics",
    "migraine": "migraine",
    "rheumatoid_arthritis": "ra",
    "severe_mental_illness": "smi",
    "sle": "sle",
}


def export_qrisk3(group: GroupData[FitConfig], output_directory: Path) -> None:
    """Write a group's QRISK3 inputs to inputs.csv, using the first imputed dataset.

    If the cohort lacks a required variable, skipped.txt is written instead, with the reason.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        table = build_qrisk3_inputs(group.read_imputed(extra_columns=EXTRA_COLUMNS)[0], group.study)
    except MissingScoreInputError as reason:
        (output_directory / "skipped.txt").write_text(
            f"No inputs for QRISK3: {reason}.\n", encoding="utf-8"
        )
        return
    with (output_directory / "inputs.csv").open("wb") as stream:
        write_csv(table, stream)


def build_qrisk3_inputs(imputed_cohort: Cohort, study: FitConfig) -> pd.DataFrame:
    """Return the QRISK3 inputs of eligible patients: aged 25 to 84 and not taking a statin."""
    inputs = build_score_inputs(imputed_cohort, study)
    patients = imputed_cohort.patients
    age = inputs.get_column("age").astype(int)
    optional_columns = patients.reindex(columns=["smoking5", "sbp_sd"])
    # The five-level variable `smoking5` grades current smokers as light (code 2), moderate (3) or
    # heavy (4). A current smoker with no grade gets the code in the setting `current_smoking`.
    current_smoker_code = (
        optional_columns["smoking5"]
        .astype(object)
        .map(SMOKING_CODES)
        .fillna(ScoresConfig.from_study(study).current_smoking)
    )
    ethnicity = pd.Index(ETHNICITIES).get_indexer(inputs.get_column("ethnicity"))
    if (ethnicity < 0).all():  # every patient would be coded as "other ethnic"
        raise MissingScoreInputError(
            f"it needs ethnicity to have levels among {', '.join(ETHNICITIES)}"
        )
    smoking = np.where(
        inputs.compute_indicator("smoking", "current"),
        current_smoker_code,
        inputs.compute_indicator("smoking", "ex"),  # code 1 for ex-smokers, and 0 for never
    )
    # BMI, systolic blood pressure and the cholesterol ratio are clipped to QRISK3's ranges.
    bmi = inputs.get_column("bmi").clip(20, 40)
    table = pd.DataFrame(
        {
            "patid": patients["patid"],
            "sex": inputs.get_column("sex"),
            "gender": inputs.compute_indicator("sex", "female").astype(int),
            "age": age,
            # Codes start at 1, and an unmatched ethnicity takes the last code, "other ethnic".
            "ethnicity": np.where(ethnicity < 0, len(ETHNICITIES), ethnicity + 1),
            "smoking": 1 + smoking.astype(int),  # the R package's codes start at 1
            "bmi": bmi,
            # The R package uses weight and height only to compute BMI, so height is a constant.
            "weight": bmi * (HEIGHT_CM / 100) ** 2,
            "height": HEIGHT_CM,
            "sbp": inputs.get_column("sbp").clip(70, 210),
            "sbp_sd": optional_columns["sbp_sd"].fillna(0),
            "tc_hdl_ratio": np.divide(inputs["tc_mmol"], inputs["hdl_mmol"]).clip(1, 11),
            # Approximate the Townsend score from the deprivation (IMD) vigintile, 1 to 20.
            "townsend": np.interp(inputs.get_column("imd"), np.arange(1, 21), TOWNSEND_SCORES),
            "treated_hypertension": (
                inputs.compute_indicator("hypertension") & inputs["bp_treated"]
            ).astype(int),
            "diabetes_type1": inputs.compute_indicator("diabetes", "type1").astype(int),
            "diabetes_type2": inputs.compute_indicator("diabetes", "type2").astype(int),
            **{
                qrisk_name: inputs.compute_indicator(predictor_name).astype(int)
                for qrisk_name, predictor_name in BINARY_PREDICTORS.items()
            },
        }
    )
    return table[age.between(25, 84) & np.logical_not(inputs["statin"])]
