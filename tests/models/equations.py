"""Example equation files: two from the manual, and the Framingham 2008 lipid equation."""

import re

from chariot.files import RESOURCE_DIRECTORY
from chariot.models.equation_file import import_equation

MANUAL = (RESOURCE_DIRECTORY / "docs/how-to/prediction.md").read_text(encoding="utf-8")
RELAPSE_YAML, BY_SEX_YAML = re.findall(r"^```yml\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
PATIENT = {"age": 70, "nodes": 1, "stage": "III", "smoker": 1}
# The linear predictor of PATIENT under RELAPSE_YAML, minus its centre. The spline's nonlinear
# basis function at nodes = 1 is (1 − 0)³ / (9 − 0)².
RELATIVE_LOG_HAZARD = 0.11 * 2 + 0.30 - 0.81 / 81 + 0.57 + 0.25 + 0.12 - 0.65

FRAMINGHAM_YAML = """
title: Framingham 2008
outcome: cardiovascular disease
predictors:
  - {name: sex, type: category, levels: [female, male]}
  - {name: age, type: number}
  - {name: tc_mgdl, type: number}
  - {name: hdl_mgdl, type: number}
  - {name: sbp, type: number}
  - {name: bp_treated, type: category, levels: [no, yes]}
  - {name: smoker, type: flag}
  - {name: diabetes, type: flag}
equations:
  - group: {sex: female}
    coefficients:
      log(age): 2.32888
      log(tc_mgdl): 1.20904
      log(hdl_mgdl): −0.70833
      log(sbp):bp_treated: {no: 2.76157, yes: 2.82263}
      smoker: 0.52873
      diabetes: 0.69154
    centre: 26.1931
    baseline_survival: {10: 0.95012}
  - group: {sex: male}
    coefficients:
      log(age): 3.06117
      log(tc_mgdl): 1.12370
      log(hdl_mgdl): -0.93263
      log(sbp):bp_treated: {no: 1.93303, yes: 1.99881}
      smoker: 0.65451
      diabetes: 0.57367
    centre: 23.9802
    baseline_survival: {10: 0.88936}
"""


def import_equation_text(text, directory):
    """Write `text` to equation.yaml in `directory`, and import it as a model."""
    (directory / "equation.yaml").write_text(text, encoding="utf-8")
    return import_equation(directory / "equation.yaml")
