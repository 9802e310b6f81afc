"""Extraction of cohort tables from CPRD Aurum or OMOP records."""
