# Risk equations from your own trial. docs/methods/competing-risks.md explains the settings.
#   chariot run competing_risks --configfile config/examples/trial.yaml
title: Risk equations from a trial

data:  # with patid, sex, time, event, time_acs, event_acs, time_stroke, event_stroke and the predictors
  patients: trial.csv
  description: the trial

predictors:
  - {name: treated, type: flag, label: Treatment}
  - {name: age, type: number, label: Age, unit: years}
  - {name: sbp, type: number, label: Systolic blood pressure, unit: mmHg}
  - {name: hscrp, type: number, label: C-reactive protein, unit: mg/L}
  - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
  - {name: chd, type: flag, label: Coronary heart disease}
  - {name: af, type: flag, label: Atrial fibrillation}

model: {formula: sex + age}

competing_risks:
  treatment: treated
  candidates: sex + age + sbp + log(hscrp) + smoking + chd + af
  outcomes:
    - {name: acs, label: Acute coronary syndrome, always: sex}
    - {name: stroke, label: Stroke, never: "chd + age:sbp"}
  main_model: false
