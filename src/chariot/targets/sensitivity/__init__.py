"""Sensitivity analyses, which repeat the study with variations of its configuration."""
