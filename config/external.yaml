# The target `external`: a saved model on this study's `data`. See docs/how-to/external-validation.md.
external:
  model: null  # the path of a model.json, or a published score's name
  study_start: null  # a delivery needs both dates; they replace those under `extraction`
  study_end: null
  may_overlap: true  # false if no patient here can be in the model's development data
  same_ids: null  # whether patient IDs match those of the development data; null infers it
  development_patients: null  # the development study's directory; by default, the one containing the model
  compare_with: null  # a release directory; by default, the one containing the model
  recalibration_share: 0.5  # proportion used to recalibrate; the rest validate the recalibrated models
