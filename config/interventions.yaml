# The intervention layer. docs/how-to/prediction.md explains every setting.
# Your own file needs only what differs: a new name adds an entry, and null removes one.
interventions:
  outcome: cardiovascular disease  # as the calculator names it

  # Each effect is applied on its `scale`: odds, risk or hazard. The paper converts all of its
  # effects to odds ratios (SBP's is a risk ratio of 0.8 per 10 mmHg lower) and multiplies the odds
  # of the risk by them. These are the converted values, so each says `scale: odds`.
  factors:  # each risk factor's direct effect on the outcome
    sbp: {unit: mmHg, effect: {ratio: 1.02655660885, scale: odds}, floor: 120, cap: 40}
    bmi: {unit: kg/m², effect: {ratio: 1.02368898199, scale: odds}, floor: 24}
    nonhdl: {unit: mmol/L, effect: {ratio: 1.23088891104, scale: odds}, floor: 2.6}
    smoking:
      steps:  # a reverse transition has the inverse effect; none returns to the first level
        - {label: Starts smoking, before: never, after: current,
           effect: {ratio: 1.496817, scale: odds}}
        - {label: Stops smoking, before: current, after: ex,
           effect: {ratio: 0.8511499, scale: odds}}

  named:  # total changes in the factors, which are not propagated further
    statin:
      label: Start a statin
      changes: {bmi: 0.33, nonhdl: -1.3268, sbp: -2.62}
      unless: statins
      never_raises_risk: true
    antihypertensive:
      label: Lower blood pressure with medicine
      amount: {unit: mmHg, usual: 10, most: 100}
      changes: {sbp: -1}
    smoking_cessation:
      label: Stop smoking
      changes: {bmi: 0.66, nonhdl: 0.06887467, sbp: -3.5}
      moves: {smoking: [current, ex]}
      never_raises_risk: true
    weight_loss:
      label: Lose weight
      amount: {unit: kg, usual: 5, most: 100, over_height_squared: true}
      changes: {bmi: -1, nonhdl: -0.1043556, sbp: -0.7}
    diet:
      label: Lower non-HDL cholesterol by diet
      amount: {unit: mmol/L, usual: 0.5, most: 10}
      changes: {nonhdl: -1, sbp: -0.2749577}
    weight_gain:
      label: Gain weight
      amount: {unit: kg, usual: 5, most: 100, over_height_squared: true}
      changes: {bmi: 1, nonhdl: 0.1043556, sbp: 0.7}
    smoking_initiation:
      label: Start smoking
      changes: {bmi: -0.61, nonhdl: -0.06365689, sbp: -0.427}
      moves: {smoking: [never, current]}

  graph:  # the causal graph in the report; not used to compute risks
    - {cause: Statin, effects: [BMI, Non-HDL, SBP]}
    - {cause: Antihypertensive, effects: [SBP]}
    - {cause: Smoking cessation, effects: [BMI, SBP, CVD]}
    - {cause: Smoking initiation, effects: [BMI, CVD]}
    - {cause: BMI, effects: [Non-HDL, SBP, CVD]}
    - {cause: Non-HDL, effects: [SBP, CVD]}
    - {cause: SBP, effects: [CVD]}

  example:  # the worked example; a later visit lists what changed, and flags not listed are absent
    - label: First visit
      person: {sex: female, age: 70, ethnicity: black caribbean, imd: 10, smoking: current,
               sbp: 160, bmi: 30, height_cm: 165, nonhdl: 10, diabetes: none}
      scenarios:
        - statin
        - antihypertensive=5
        - antihypertensive=10
        - antihypertensive=15
        - smoking_cessation
        - weight_loss=5
        - weight_loss=10
        - smoking=ex,bmi=-3.673,nonhdl=-3,sbp=-20  # 10 kg at 165 cm
    - label: One year later
      person: {age: 71, smoking: ex, bmi: 28.163, nonhdl: 8}  # 5 kg lighter
      scenarios: [antihypertensive=5, antihypertensive=10, antihypertensive=15, antihypertensive=20]
