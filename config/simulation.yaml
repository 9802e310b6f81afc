# The target `simulation`: repeated cohorts with known truth. See docs/methods/robustness-checks.md.
simulation:
  people: 10000  # in each repeat
  reference_people: 1000000  # a very large cohort, to estimate each method's large-sample limit
  years: 10
  seed: 1
  repeats_per_job: 50
  formula: >-
    rcs(age, [25, 40, 57.5, 75]) + caltime
    + age * (sex + sbp + bmi + nonhdl + smoking + diabetes + hypertension)
  weighting_formula: rcs(age, [25, 40, 57.5, 75]) + sex + sbp + nonhdl + smoking + diabetes + hypertension
  synthetic: {drop_in: strong, hazard_multiplier: 3}  # overrides the generator's settings
  imputation: {chains: 5, iterations: 4}  # overrides `imputation` in scenarios with missing values
  scenarios:
    - {name: assumptions_met, label: Assumptions met, repeats: 500}
    - {name: wrong_effects, label: Effects assumed at half their size, repeats: 100, effect_multiplier: 0.5}
    - {name: unmeasured, label: Drop-in driven by something unmeasured, repeats: 100,
       synthetic: {unmeasured: 0.7}}
    - {name: miscalibrated, label: A miscalibrated model, repeats: 100,
       distortion: {level: 1.5, slope: 1.25}}
    - {name: waning, label: Effects that wane after the horizon, repeats: 100, years: 5,
       synthetic: {waning: 0.5}}
    - {name: missing, label: Missing values, repeats: 100, synthetic: {missingness: 1}}
    - name: small_subgroup
      label: A small subgroup
      repeats: 200
      subgroup: {ethnicity: [bangladeshi, black african, black caribbean, chinese, indian,
                             other asian, other ethnic, pakistani]}
