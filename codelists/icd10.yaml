# Hospital diagnoses and causes of death. Model-labelled, with no clinical review.
# A three-character code covers its children, unless the list names one of them.

uom_cvd_icd:
  about: Coronary heart disease, ischaemic stroke or transient ischaemic attack
  icd10: G45 G46 I20-I25 I63-I66 G81.9 I69.3 I69.4
uom_exclusion_icd:
  about: The outcome, or intracerebral haemorrhage
  includes: uom_cvd_icd
  icd10: I61 I62 I62.9 I69.1
myocardial_infarction_icd: {about: Acute or subsequent myocardial infarction, icd10: I21 I22}
stroke_icd: {about: "Ischaemic, haemorrhagic or unspecified stroke", icd10: I61 I63 I64}
heart_failure_icd: {about: Heart failure, icd10: I50 I11.0 I13.0 I13.2}
peripheral_arterial_disease_icd: {about: Peripheral arterial disease, icd10: I70.2 I73.9 I74.3-I74.5}
cardiovascular_death_icd:
  about: The outcome, or another hypertensive, cardiac, cerebrovascular or arterial cause
  includes: uom_cvd_icd
  icd10: I10-I13 I15 I46-I49 I50 I51 I61 I67 I69.1 I69.8 I70-I73
