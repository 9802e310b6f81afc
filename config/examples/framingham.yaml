# A study on cohort tables with other predictors: the Framingham teaching data (NHLBI and Boston
# University), which is for teaching and not for findings. docs/reference/cohort-tables.md gives the layout.
#   chariot run --configfile config/examples/framingham.yaml
extends: chariot  # for its effects of treatment and smoking, and its interventions
title: Cardiovascular risk in the Framingham teaching cohort

data:  # relative to the study directory
  patients: ../shared/reference/framingham/patients.csv
  changes: ../shared/reference/framingham/changes.csv
  description: the Framingham teaching data

by: []  # 4,215 people support one model, not two

predictors:
  - {name: age, type: number, label: Age, unit: years, range: [30, 70]}
  - {name: sbp, type: number, label: Systolic blood pressure, unit: mmHg, range: [80, 250]}
  - {name: bmi, type: number, label: Body mass index, unit: kg/m², range: [15, 55]}
  - {name: cholesterol, type: number, label: Total cholesterol, unit: mmol/L, range: [2, 16]}
  - {name: glucose, type: number, label: Glucose, unit: mg/dL, range: [40, 400]}
  - {name: diabetes, type: flag, label: Diabetes}
  - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
  - {name: education, type: category, label: Education, levels: ["1", "2", "3", "4"]}

imputation:
  auxiliary: education

model:
  formula: sex + rcs(age, 3) + sbp + bmi + cholesterol + log(glucose) + diabetes + smoking
  calendar_time: null

validation:
  groups: 10
  groups_in_subgroup: 5
  subgroups:
    - {by: sex}
    - {by: age, cuts: [45, 55]}

# The other targets that suit this cohort: chariot run competing_risks learners scores ...
competing_risks:
  candidates: sex + age + sbp + bmi + cholesterol + log(glucose) + diabetes + smoking + education
  years: [5, 10, 15, 20]

learners:
  years: 10

scores:  # with no HDL cholesterol, only one published equation can be applied
  equations: [{name: framingham2008_bmi, outcome: null, refit: true}]
