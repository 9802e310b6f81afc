"""Comparison of published risk scores with the study's model (Wolfson et al. 2017)."""
