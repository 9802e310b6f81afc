# Lifetime risk and years gained. docs/methods/lifetime.md explains every setting.
lifetime:
  formula: null  # for both causes; null uses the study's terms that do not involve age
  ageing: []  # predictors that change with age; the others stay at their current values
  fewest_followed: 30  # the model covers the ages at which this many patients are at risk
  events_per_step: 10  # years of age are merged until each hazard interval has this many events
  to_age: 90  # for the report's figures, capped at the oldest age covered
  from_ages: [40, 55, 70]  # at which the report gives gains
  age_cuts: [40, 50, 60, 70, 80]  # boundaries of the age bands for validation
  scenarios: null  # null uses each named intervention at its usual amount
