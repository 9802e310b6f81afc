# Six learners on your own cohort. docs/methods/learners.md explains the settings.
#   chariot run learners --configfile config/examples/biobank.yaml
title: Machine learning in a biobank

data:  # with patid, sex, time, event, time_coronary, event_coronary and the predictors below
  patients: biobank.csv
  description: the biobank

by: [sex, stratum]

predictors:
  - {name: stratum, type: category, label: Stratum, levels: [low risk, high risk, affected]}
  - {name: age, type: number, label: Age, unit: years}
  - {name: bmi, type: number, label: Body mass index, unit: kg/m²}
  - {name: ldl, type: number, label: LDL cholesterol, unit: mmol/L}
  - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
  - {name: diabetes, type: flag, label: Diabetes}

learners:
  outcomes: [{name: coronary, label: Coronary disease}]
