"""Parsing and validation of user-supplied cohort tables."""
