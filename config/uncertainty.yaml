# The target `uncertainty`: how modelling choices affect individual risks. See
# docs/methods/uncertainty.md.
uncertainty:
  years: 10
  ages: [25, 84]
  excludes: [statins]  # binary variables at baseline

  models:  # each extends the previous model; terms whose columns are absent are dropped
    - name: A
      label: QRISK2's predictors
      adds: >-
        age + bmi + af + cholhdl_ratio + ckd45 + ethnicity + fhcvd + hypertension:antihypertensives
        + ra + sbp + smoking + diabetes + imd
      polynomials: [age, bmi]
    - name: B
      label: QRISK3's predictors
      adds: antipsychotics + corticosteroids + ckd + impotence + hiv + migraine + smi + sbp_sd + sle
      drops: [ckd45]
    - name: C
      label: Further predictors
      adds: alcohol_abuse + anxiety + lvh + record_days + prescription_items
    - {name: D, label: Calendar time, adds: caltime, polynomials: [caltime]}
    - {name: E, label: A random intercept for region, random_intercept: region}
    - {name: F, label: Stochastic imputation at prediction, inputs: imputed}

  predictors:  # added to the study's if the cohort has them
    - {name: cholhdl_ratio, type: number, label: Total to HDL cholesterol ratio}
    - {name: sbp_sd, type: number, label: Variability of systolic blood pressure, unit: mmHg}
    - {name: ckd45, type: flag, label: "Chronic kidney disease, stage 4 or 5"}
    - {name: hiv, type: flag, label: HIV}
    - {name: alcohol_abuse, type: flag, label: Alcohol abuse}
    - {name: anxiety, type: flag, label: Anxiety}
    - {name: lvh, type: flag, label: Left ventricular hypertrophy}
    - {name: record_days, type: number, label: Days with a record in the past year}
    - {name: prescription_items, type: number, label: Prescription items in the past year}
