# From records, in CPRD Aurum or OMOP, to cohort tables. docs/reference/extraction.md explains every setting.
extraction:
  study_start: 2005-01-01
  study_end: 2020-03-01  # no later than the end of the linked hospital and death records
  calendar_origin: 2005-01-01
  ages: [18, 86]  # at entry, in years
  registration_days: 365  # registered for this long before entry
  index: entry  # or {first: LIST}, {age: 65}, {date: 2010-01-01} or {random: SEED}
  include: []  # criteria, each with a label and the fields of a flag
  exclude: []
  hospital_diagnoses: primary  # or any
  visit_days: [365, 730, 1096, 1461, 1826]
  episode_days: 180  # an issue counts as treatment for this long
  death_lag_days: 30  # a death from the outcome this soon after exit counts, dated at exit
  linkage: true  # false reads no hospital, death or deprivation file
  known_complete: false  # true continues even if directories or patients appear to lack files
  regions: null  # older or newer: the region numbering, if the delivery has no Region.txt
  region_field: null  # in OMOP, the column of `location` that is the region: state, county or city
  excluded_practices:  # merged into others, where their patients appear again
    [20024, 20036, 20091, 20171, 20178, 20202, 20254, 20389, 20430, 20452, 20469, 20487, 20552,
     20554, 20640, 20717, 20734, 20737, 20740, 20790, 20803, 20822, 20868, 20912, 20996, 21001,
     21015, 21078, 21112, 21118, 21172, 21173, 21277, 21281, 21331, 21334, 21390, 21430, 21444,
     21451, 21529, 21553, 21558, 21585]

  memory_limit: 4GB  # per job; does not affect results
  parts_per_job: 10  # maximum files of a table that one job reads; does not affect results

  codelists:  # each list comes from the first of these that has it; see docs/reference/codelists.md
    files: {}  # name: path, or name: {path, column, system, where}
    folder: null  # a directory of files with the CHARIOT authors' file names
    portable: null  # true accepts our definitions, which have had no clinical review
    definitions: codelists  # definitions in this directory override the bundled ones

  exclusion:
    label: cardiovascular disease or intracerebral haemorrhage
    any: [edh_exclusion]
    hospital: [uom_exclusion_icd]
  outcome:  # `any` is every kind of record; `primary_care` is another choice
    label: coronary heart disease, ischaemic stroke or transient ischaemic attack
    any: [edh_cvd]
    hospital: [uom_cvd_icd]
    death_record: [uom_cvd_icd]
  further_outcomes:
    - name: hard_cvd
      any: [myocardial_infarction, stroke]
      hospital: [myocardial_infarction_icd, stroke_icd]
      death_record: [cardiovascular_death_icd]
    - name: hard_cvd_or_failure
      any: [myocardial_infarction, stroke, heart_failure]
      hospital: [myocardial_infarction_icd, stroke_icd, heart_failure_icd]
      death_record: [cardiovascular_death_icd, heart_failure_icd]
    - name: broad_cvd
      any: [edh_cvd, heart_failure, peripheral_arterial_disease]
      hospital: &broad [uom_cvd_icd, heart_failure_icd, peripheral_arterial_disease_icd]
      death_record: *broad

  treatments:
    - {name: statin, codelist: uom_statins}
    - {name: antihypertensive, codelist: uom_antihypertensives}

  more_variables: []  # added to `variables`; one with the same name replaces it

  # Look-back windows include both endpoints; valid ranges exclude both.
  variables:
    - {name: age, kind: age}
    - {name: caltime, kind: calendar_time}
    - name: ethnicity
      kind: ethnicity
      levels:  # among records on the same day, the first level listed takes precedence
        - {level: bangladeshi, hospital: [Bangladesi, Bangladeshi], race_concepts: [38003575],
           codelists: [edh_bangladeshi]}
        - {level: black african, hospital: [Bl_Afric], race_concepts: [38003600],
           codelists: [edh_black_african]}
        - {level: black caribbean, hospital: [Bl_Carib], race_concepts: [38003609],
           codelists: [edh_caribbean]}
        - {level: chinese, hospital: [Chinese], race_concepts: [38003579], codelists: [edh_chinese]}
        - {level: indian, hospital: [Indian], race_concepts: [38003574], codelists: [edh_indian]}
        - {level: other asian, hospital: [Oth_Asian], race_concepts: [8515],
           codelists: [edh_oth_asian, edh_white_asian]}
        - level: other ethnic
          hospital: [Other, Mixed, Bl_Other]
          race_concepts: [8516, 8522, 8557, 8657, 38003598, 38003599, 38003615, 38003616]
          codelists: [edh_oth_ethnic, edh_oth_black, edh_oth_mixed, edh_white_black_african,
                      edh_white_black_caribbean]
        - {level: pakistani, hospital: [Pakistani], race_concepts: [38003589], codelists: [edh_pakistani]}
        - {level: white, hospital: [White], race_concepts: [8527, 38003614],
           codelists: [edh_white_british, edh_irish, edh_oth_white]}
    - {name: imd, kind: deprivation}
    - {name: region, kind: region}
    - {name: sbp, kind: latest_value, codelist: edh_sbp, unit: mmHg, lookback_days: 1826, valid_range: [70, 210]}
    - name: bmi
      kind: ratio
      codelist: edh_bmi
      unit: kg/m2
      numerator: {codelist: weight, unit: kg}
      denominator: {codelist: height, unit: m}
      power: 2
      lookback_days: 1826
      valid_range: [18, 47]
    - name: nonhdl
      kind: non_hdl
      total: &total {codelist: muzambi_cholesterol, unit: mmol/L, molar_mass: 386.65}
      hdl: &hdl {codelist: muzambi_hdl, unit: mmol/L, molar_mass: 386.65}
      ldl: &ldl {codelist: muzambi_ldl, unit: mmol/L, molar_mass: 386.65}
      ldl_factor: 1.24
      prefer: difference  # or newest
      lookback_days: 1826
      valid_range: [0.4, 20.7]
    - name: smoking
      kind: smoking
      codelists: &smoking
        [edh_smoking_non, edh_smoking_ex, edh_smoking_light, edh_smoking_mod, edh_smoking_heavy]
    - name: diabetes
      kind: category
      levels: [{level: type1, codelists: [edh_t1dia]}, {level: type2, codelists: [edh_t2dia]}]
      otherwise: none
    - {name: hypertension, kind: flag, codelist: edh_hypertension}
    - {name: ra, kind: flag, codelist: edh_ra}
    - {name: af, kind: flag, codelist: edh_af}
    - {name: ckd, kind: flag, codelist: edh_ckd}
    - {name: smi, kind: flag, codelist: edh_smi}
    - {name: fhcvd, kind: flag, codelist: edh_fhcvd}
    - {name: migraine, kind: flag, codelist: edh_migraine}
    - {name: sle, kind: flag, codelist: edh_sle}
    - {name: corticosteroids, kind: flag, codelist: uom_oral_corticosteroids, lookback_days: 182, at_least: 2}
    - {name: antipsychotics, kind: flag, codelist: uom_antipsychotics, lookback_days: 182, at_least: 2}
    - {name: copd, kind: flag, codelist: ah_copd}
    - {name: intellectual_disability, kind: flag, codelist: ah_intellectual_disability}
    - {name: downs_syndrome, kind: flag, codelist: ah_downs_syndrome}
    - {name: oral_cancer, kind: flag, codelist: ah_oral_cancer}
    - {name: brain_cancer, kind: flag, codelist: ah_brain_cancer}
    - {name: lung_cancer, kind: flag, codelist: ah_lung_cancer}
    - {name: blood_cancer, kind: flag, codelist: ah_blood_cancer}
    - {name: pre_eclampsia, kind: flag, only: female, codelist: uom_pre_eclampsia}
    - name: postnatal_depression
      kind: flag
      only: female
      codelist: uom_postnatal_depression
      alternatives: [{codelist: uom_postnatal_depression_score, valid_range: [14, 31]}]
    - name: impotence
      kind: flag
      only: male
      codelist: edh_impotence
      alternatives: [{codelist: uom_impotence, lookback_days: 182, at_least: 2, last_within_days: 28}]
    - {name: statins, kind: flag, codelist: uom_statins, lookback_days: 182, at_least: 2}
    - {name: antihypertensives, kind: flag, codelist: uom_antihypertensives, lookback_days: 182, at_least: 2}

    # For published scores and other models
    - {name: sbp_sd, kind: standard_deviation, codelist: edh_sbp, unit: mmHg, lookback_days: 1826, valid_range: [70, 210]}
    - name: cholhdl_ratio
      kind: ratio
      codelist: muzambi_ratio
      numerator: *total
      denominator: *hdl
      lookback_days: 1826
      valid_range: [1, 12]
    - {name: cholesterol, kind: latest_value, <<: *total, lookback_days: 1826, valid_range: [0.4, 20.7]}
    - {name: hdl, kind: latest_value, <<: *hdl, lookback_days: 1826, valid_range: [0.4, 20.7]}
    - {name: ldl, kind: latest_value, <<: *ldl, lookback_days: 1826, valid_range: [0.4, 20.7]}
    - {name: smoking5, kind: smoking, codelists: *smoking, by_amount: true}
    - {name: creatinine, kind: latest_value, codelist: creatinine, unit: umol/L, molar_mass: 113.12,
       lookback_days: 1826, valid_range: [10, 2000]}
    - {name: ckd45, kind: flag, codelist: ckd45}
    - {name: hiv, kind: flag, codelist: hiv}
    - {name: alcohol_abuse, kind: flag, codelist: alcohol_abuse}
    - {name: anxiety, kind: flag, codelist: anxiety}
    - {name: lvh, kind: flag, codelist: lvh}
    - {name: record_days, kind: activity, of: observation_days, lookback_days: 364}
    - {name: prescription_items, kind: activity, of: issues, lookback_days: 364}
