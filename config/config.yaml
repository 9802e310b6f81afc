# The CHARIOT study, on synthetic data. docs/reference/configuration.md explains every setting.
# Your own file needs only what differs: mappings merge with these, and lists replace them.
extends: chariot  # for a study of your own, see `chariot init DIR --cohort FILE`
title: "CHARIOT: cardiovascular risk under intervention"

data:  # with neither a delivery nor patients, the generator supplies the data
  delivery: null  # the directory of a CPRD Aurum delivery
  patients: null  # or cohort tables, as CSV or Parquet
  changes: null
  visits: null
  description: null
  # Format of the cohort tables
  columns: {}  # your column names, such as {patid: pid, time: rfstime, event: status}
  time_unit: days  # or months, years
  events: null  # event codes, if not 0, 1 and 2 (competing event): such as {censored: 1, outcome: 2}
  missing: []  # codes for a missing predictor, such as [-9, 999]

by: [sex]  # one model per group; [] fits a single model

predictors:
  - {name: age, type: number, label: Age, unit: years, range: [17.99, 86]}
  - {name: caltime, type: number, label: Calendar time, unit: days}
  - name: ethnicity
    type: category
    label: Ethnicity
    levels: [white, bangladeshi, black african, black caribbean, chinese, indian, other asian,
             other ethnic, pakistani]
  - {name: imd, type: number, label: Deprivation, unit: twentieths, range: [1, 20],
     hint: "1 is the least deprived, 20 the most"}
  - name: region
    type: category
    label: Region
    levels: [London, North East, North West, Yorkshire and The Humber, East Midlands,
             West Midlands, East of England, South West, South Central, South East Coast,
             South East]
  - {name: sbp, type: number, label: Systolic blood pressure, unit: mmHg, range: [70, 210]}
  - {name: bmi, type: number, label: Body mass index, unit: kg/m², range: [18, 47]}
  - {name: nonhdl, type: number, label: Non-HDL cholesterol, unit: mmol/L, range: [0.4, 20.7]}
  - {name: smoking, type: category, label: Smoking, levels: [never, ex, current]}
  - {name: diabetes, type: category, label: Diabetes, levels: [none, type1, type2]}
  - {name: hypertension, type: flag, label: Hypertension}
  - {name: ra, type: flag, label: Rheumatoid arthritis}
  - {name: af, type: flag, label: Atrial fibrillation}
  - {name: ckd, type: flag, label: Chronic kidney disease}
  - {name: smi, type: flag, label: Severe mental illness}
  - {name: fhcvd, type: flag, label: Family history of CVD}
  - {name: migraine, type: flag, label: Migraine}
  - {name: sle, type: flag, label: Systemic lupus erythematosus}
  - {name: corticosteroids, type: flag, label: Oral corticosteroids}
  - {name: antipsychotics, type: flag, label: Atypical antipsychotics}
  - {name: copd, type: flag, label: COPD}
  - {name: intellectual_disability, type: flag, label: Intellectual disability}
  - {name: downs_syndrome, type: flag, label: Down's syndrome}
  - {name: oral_cancer, type: flag, label: Oral cancer}
  - {name: brain_cancer, type: flag, label: Brain cancer}
  - {name: lung_cancer, type: flag, label: Lung cancer}
  - {name: blood_cancer, type: flag, label: Blood cancer}
  - {name: pre_eclampsia, type: flag, label: Pre-eclampsia, only: female}
  - {name: postnatal_depression, type: flag, label: Postnatal depression, only: female}
  - {name: impotence, type: flag, label: Impotence, only: male}
  - {name: statins, type: flag, label: Statins}
  - {name: antihypertensives, type: flag, label: Antihypertensives}

imputation:
  method: matching  # as in the paper; or auto, smcfcs, miceforest or complete_cases
  timing: before_split  # as in the paper; within_validation imputes each part separately
  chains: 10
  iterations: 20
  donors: 5
  seed: 1
  use_outcome: true
  auxiliary: rcs(age, [25, 40, 57.5, 75]) * (statins + antihypertensives)
  shift: {}

split:
  design: random  # or cross_validation or bootstrap; or temporal, with `by` and `cut`; or clusters, with `by`
  development: 0.7
  seed: 1

model:
  formula: >-
    rcs(caltime, 4) + rcs(age, [25, 40, 57.5, 75]) * (
    rcs(imd, [1, 10, 20]) + rcs(sbp, 3) + rcs(bmi, 3) + rcs(nonhdl, 3)
    + smoking + ethnicity + diabetes + hypertension + ra + af + ckd + smi + fhcvd + migraine + sle
    + corticosteroids + antipsychotics + copd + intellectual_disability + downs_syndrome
    + oral_cancer + brain_cancer + lung_cancer + blood_cancer
    + pre_eclampsia + postnatal_depression + impotence)
  competing_events: censor  # net risk, as in the paper; `model` gives cumulative incidence
  simplify: true  # suits the small demonstration; false keeps the full formula, as in the paper
  shrinkage: 0.99  # target shrinkage factor for Riley's sample size
  calendar_time: caltime
  effects:  # of a change during follow-up; scale is hazard, risk or odds
    statin: {ratio: 0.73327, scale: hazard}
    antihypertensive: {ratio: 0.72285, scale: hazard}
    starts_smoking: {ratio: 1.4064, scale: hazard}
    stops_smoking: {ratio: 0.81217, scale: hazard}
  exposures:  # multi-level exposures; every other effect is a drug with levels off and on
    smoking: {levels: [never, current, ex], effects: [starts_smoking, stops_smoking], return_means: ex}
  effect_multiplier: 1  # of the log hazard ratios; 0 ignores changes in treatment

validation:
  years: [5, 10]
  groups: 100
  groups_in_subgroup: 10
  threshold: 0.1  # the risk at which treatment is offered
  subgroups:
    - {by: ethnicity}
    - {by: age, cuts: [30, 40, 50, 60, 70, 80]}
    - {by: region}
  visit_days: [365, 730, 1096, 1461, 1826]

weighting:  # inverse probability of censoring weights, the second counterfactual estimator
  formula: null  # for the rate of treatment change; null uses the model's main effects
  largest: 100  # weights are truncated at this value

lifetime:  # other settings are in lifetime.yaml
  ageing: [sbp, bmi, nonhdl, diabetes, hypertension, ra, af, ckd, smi, fhcvd, migraine, sle, corticosteroids,
           antipsychotics, copd, oral_cancer, brain_cancer, lung_cancer, blood_cancer, impotence]

uncertainty:  # other settings are in uncertainty.yaml
  population:  # to which reclassification is extrapolated
    label: England in 2016, aged 25 to 84
    people: 37273200
    eligible_share: 0.79
    calendar_time: 4017  # 1 January 2016, in days from the calendar origin

bootstrap:
  samples: 100  # the paper used 500
  patients_shown: 3000
  seed: 1

disclosure:
  threshold: 10  # counts under this are suppressed
  rounding: 10  # other counts are rounded to a multiple of this

computing:  # smaller batches give more parallel jobs; results are unchanged
  extraction_jobs: null  # jobs that derive the cohort; null is one per 4 GB of files
  chains_per_job: 5
  bootstraps_per_job: 50
  fold_jobs: 2  # jobs that share the folds of cross-validation, or the clusters
