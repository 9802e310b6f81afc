"""Sensitivity of individual predicted risks to modelling choices (Pate et al. 2019)."""
