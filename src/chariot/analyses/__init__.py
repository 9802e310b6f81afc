"""The analyses of a study: each turns patient-level data into summary tables."""
