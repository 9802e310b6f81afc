# The generator, which supplies the data when `data` names none. See docs/reference/synthetic.md.
synthetic:
  people: 200000  # cohort size; a delivery also contains people whom the extraction excludes
  seed: 1
  population: primary_care  # or trial, biobank: the presets of competing_risks and learners
  write: delivery  # or omop; or tables, which skips the raw records and their extraction
  study_end: 2020-03-01  # a later date follows the same people for longer

  # Data-generating model
  outcomes: total_effects  # or intervention_layer: changes act through that layer's odds ratios
  effects:  # hazard ratios of a change during follow-up
    statin: 0.73327
    antihypertensive: 0.72285
    starts_smoking: 1.4064
    stops_smoking: 0.81217
  hazard_multiplier: 1  # higher values give a small cohort more events
  secular_trend: 0.987  # hazard ratio for each calendar year
  region_effects:  # hazard ratios
    North East: 1.15
    North West: 1.15
    Yorkshire and The Humber: 1.08
    East Midlands: 1.02
    West Midlands: 1.02
    East of England: 0.95
    South West: 0.98
    South Central: 0.93
    London: 0.92
    South East Coast: 0.95
  waning: 0  # proportion by which differences in log hazard shrink after 5 years
  other_deaths: 1  # multiplies the rate of death from other causes
  drift: 1  # multiplies the yearly random change in blood pressure, BMI and cholesterol
  drop_in: usual  # multiplies the rate of starting a drug: none (0), usual (1), strong (4) or a number
  unmeasured: 0  # SD of an unobserved frailty, with mean 1, that multiplies the drop-in rate and the hazard
  missingness: 1  # multiplies the probability that a value is missing
  interaction: 0.1  # in the biobank, the log hazard ratio of BMI × pulse, each in SDs

  delivery:
    layout: 2021  # or 2024
    packaging: mixed  # or text, zip, nested_zip
    imd_groups: 20  # or 10, 5
    people_per_set: 50000
    rows_per_part: 700000
    unlisted_records: 0  # extra old observations per person that match no codelist
    traps:
      # These must not change the extracted cohort tables
      long_identifiers: true
      placeholder_dates: true
      future_and_empty_dates: true
      icd_spelling: true
      icd_parents: true
      icd9_deaths: true
      merged_practices: true
      repeated_rows: true
      header_only_part: true
      misleading_names: true
      quotes_and_backslashes: true
      three_death_dates: true
      absent_from_linked_files: true
      longer_linkage: true
      mixed_units: true
      mixed_date_formats: false
      other_text_forms: false
      duplicate_files: false
      renumbered_regions: false
      dictionary_drift: false
      # These must make the extraction fail with an error
      month_first_dates: false
      conflicting_patients: false
      missing_part: false
      cut_part: false
      damaged_archive: false
      gold_files: false
      no_region_lookup: false
      spreadsheet_codelist: false
      unresolved_codelist: false
