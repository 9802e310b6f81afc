"""Comparison of machine-learning classifiers with a Cox model (Taha et al. 2025)."""
