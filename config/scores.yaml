# The target `scores`: published equations versus this study's model. See docs/methods/published-
# scores.md.
scores:
  training: 0.5  # proportion used to refit the equations and to fit this study's model
  bands: [0.05, 0.10, 0.15, 0.20]  # of 10-year risk; other horizons scale these and the threshold
  threshold: 0.075
  risk_region: low  # for SCORE2; the UK is low
  established_disease: false  # true applies only the equations for people who have had an event
  black_ethnicities: [black african, black caribbean]  # for the Pooled Cohort Equations

  equations:  # `outcome` selects the columns time_<name> and event_<name>; null is the main outcome
    - {name: framingham2008_lipid, outcome: broad_cvd, refit: true}
    - {name: framingham2008_bmi, outcome: broad_cvd, refit: true}
    - {name: pce2013, outcome: hard_cvd, refit: true}
    - {name: score2, outcome: hard_cvd}
    - {name: score2_op, outcome: hard_cvd}
    - {name: prevent_base, predicts: ascvd, outcome: hard_cvd}
    - {name: prevent_base, predicts: cvd, outcome: hard_cvd_or_failure}
    - {name: framingham2000_recurrent, outcome: null}

  # Risks computed elsewhere, such as {column: qrisk3, label: QRISK3, file: qrisk3.csv,
  # percent: true, ages: [25, 84], excludes: [statins]}
  supplied: []
  current_smoking: 2  # for QRISK3, a smoker whose amount is unknown: 2 light, 3 moderate, 4 heavy

  subpopulations:
    - {label: Not on a statin, where: {statins: [0]}}
    - {label: White or black, where: {ethnicity: [white, black african, black caribbean]}}
    - {label: Black, where: {ethnicity: [black african, black caribbean]}}

  predictors:  # added to the study's, and imputed, if the cohort has them
    - {name: hdl, type: number, label: HDL cholesterol, unit: mmol/L, range: [0.15, 6]}
    - {name: cholesterol, type: number, label: Total cholesterol, unit: mmol/L, range: [1, 26]}
    - {name: creatinine, type: number, label: Creatinine, unit: µmol/L, range: [10, 2000]}
