# The target `learners`: machine learning compared with a Cox model. See docs/methods/learners.md.
learners:
  # With your own data, null selects the study's outcome and every predictor.
  outcomes: null  # such as [{name: heart_failure, label: Heart failure}]
  features: null  # a list of predictors
  years: 7
  folds: 5
  seed: 1
  most_missing: 0.2  # columns, then rows, with a larger proportion missing are dropped
  rarest_level: 0.05  # rarer levels of a category are merged
  fewest_events: 50  # minimum events in a stratum's training data for it to be fitted
  most_patients: 50000  # maximum training sample per stratum, shared by all models

  grids:  # hyperparameter grids, with each library's parameter names; null omits a learner
    neural_network: {alpha: [0.3, 3]}
    boosting: {num_leaves: [4, 12], n_estimators: [100, 300]}
    random_forest: {min_samples_leaf: [10, 40]}
    stepwise_logistic: {entry: [2, 6]}  # chi-squared threshold for entry; 2 corresponds to AIC
    lasso_logistic: {C: [0.003, 0.02, 0.2]}
    support_vector_machine: {C: [0.01, 0.1, 1]}

  preset:  # overrides the study's settings when the data are synthetic
    title: Machine learning in a simulated biobank
    synthetic: {population: biobank, people: 100000, write: tables, hazard_multiplier: 2}
    by: [sex, stratum]
    learners:
      outcomes:
        - {name: heart_failure, label: Heart failure}
        - {name: coronary, label: Coronary disease}
    predictors:
      - {name: stratum, type: category, label: Stratum, levels: [low risk, high risk, affected]}
      - {name: age, type: number, label: Age, unit: years}
      - {name: bmi, type: number, label: Body mass index, unit: kg/m²}
      - {name: sbp, type: number, label: Systolic blood pressure, unit: mmHg}
      - {name: pulse, type: number, label: Pulse, unit: a minute}
      - {name: ldl, type: number, label: LDL cholesterol, unit: mmol/L}
      - {name: glucose, type: number, label: Glucose, unit: mmol/L}
      - {name: urea, type: number, label: Urea, unit: mmol/L}
      - {name: neutrophils, type: number, label: Neutrophils, unit: billion/L}
      - {name: grip, type: number, label: Grip strength, unit: kg}
      - {name: screen_hours, type: number, label: Screen time, unit: hours a day}
      - {name: sleep_hours, type: number, label: Sleep, unit: hours a day}
      - {name: bone_density, type: number, label: Bone density, unit: g/cm²}
      - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
      - {name: added_salt, type: category, label: Added salt, levels: [never, sometimes, usually, always]}
      - {name: hypertension, type: flag, label: Hypertension}
      - {name: diabetes, type: flag, label: Diabetes}
      - {name: lung_disease, type: flag, label: Lung disease}
      - {name: family_history, type: flag, label: Family history}
      - {name: variant, type: flag, label: A genetic variant}
