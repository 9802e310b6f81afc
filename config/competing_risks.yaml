# The target `competing_risks`. See docs/methods/competing-risks.md.
competing_risks:
  # With your own data, null selects the study's outcome, every predictor, and no treatment arm.
  outcomes: null  # such as [{name: stroke, label: Stroke, always: sbp, never: "age:bmi"}]
  candidates: null  # a formula
  treatment: null  # a binary variable, which is always in the equation
  interactions: true  # also consider every two-way interaction of the candidates
  samples: 100  # bootstrap samples
  keep: 0.5  # the proportion of samples in which a term must be selected
  folds: 10
  years: [1, 2, 3, 4]
  seed: 1
  main_model: true  # also report the effect of competing deaths on the main model

  preset:  # overrides the study's settings when the data are synthetic
    title: Risk equations from a simulated secondary-prevention trial
    synthetic: {population: trial, people: 17604, write: tables}
    by: []
    competing_risks:
      treatment: treated
      outcomes:
        - {name: acs, label: Acute coronary syndrome, framingham: true}
        - {name: stroke, label: Stroke}
      candidates: >-
        age + sex + smoking + apnoea + copd + chd + prior_acs + revascularisation + af
        + cerebrovascular + prior_stroke + tia + sbp + cholhdl_ratio + log(hscrp) + uacr
        + angina_drugs + antiplatelets + bmi + hba1c + pulse + arthritis
    predictors:
      - {name: treated, type: flag, label: Treatment}
      - {name: age, type: number, label: Age, unit: years}
      - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
      - {name: apnoea, type: flag, label: Sleep apnoea}
      - {name: copd, type: flag, label: COPD}
      - {name: chd, type: flag, label: Coronary heart disease}
      - {name: prior_acs, type: flag, label: Earlier acute coronary syndrome}
      - {name: revascularisation, type: flag, label: Revascularisation}
      - {name: af, type: flag, label: Atrial fibrillation}
      - {name: cerebrovascular, type: flag, label: Cerebrovascular disorder}
      - {name: prior_stroke, type: flag, label: Earlier stroke}
      - {name: tia, type: flag, label: Transient ischaemic attack}
      - {name: sbp, type: number, label: Systolic blood pressure, unit: mmHg}
      - {name: cholhdl_ratio, type: number, label: Total to HDL cholesterol ratio}
      - {name: hdl, type: number, label: HDL cholesterol, unit: mmol/L}
      - {name: hscrp, type: number, label: C-reactive protein, unit: mg/L}
      - {name: uacr, type: number, label: Urine albumin to creatinine ratio, unit: mg/mmol}
      - {name: angina_drugs, type: flag, label: Drugs for angina}
      - {name: antiplatelets, type: flag, label: Antiplatelet drugs}
      - {name: bmi, type: number, label: Body mass index, unit: kg/m²}
      - {name: hba1c, type: number, label: HbA1c, unit: "%"}
      - {name: pulse, type: number, label: Pulse, unit: a minute}
      - {name: arthritis, type: flag, label: Arthritis}
      - {name: diabetes, type: flag, label: Diabetes}
