"""Saved risk models, prediction under interventions, and published risk equations."""
