# The target `sensitivity`. Each variation overrides the study's `settings`, or replaces text in its
# formula. See docs/methods/robustness-checks.md.
sensitivity:
  variations:
    - {name: no_offsets, label: No offsets, settings: {model: {effect_multiplier: 0}}}
    - {name: half_effects, label: Effects halved, settings: {model: {effect_multiplier: 0.5}}}
    - {name: larger_effects, label: Effects × 1.5, settings: {model: {effect_multiplier: 1.5}}}
    - {name: short_episodes, label: 90-day episodes, settings: {extraction: {episode_days: 90}}}
    - {name: no_calendar_time, label: No calendar time, formula_edits: {"rcs(caltime, 4) +": ""}}
    - {name: three_age_knots, label: 3 age knots, formula_edits: {"[25, 40, 57.5, 75]": "3"}}
    - name: complete_cases
      label: Complete cases
      settings: {imputation: {method: complete_cases}}
    - name: not_at_random
      label: Imputed values shifted down
      settings: {imputation: {shift: {sbp: -5, bmi: -1, nonhdl: -0.3}}}
    - name: forests
      label: Imputation by miceforest
      settings: {imputation: {method: miceforest, chains: 3, iterations: 4}}
