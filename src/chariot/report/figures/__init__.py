"""Plotting functions, each of which takes released tables and returns a Matplotlib figure."""
