"""Simulation study of bias and coverage, in synthetic cohorts with known true risks."""
