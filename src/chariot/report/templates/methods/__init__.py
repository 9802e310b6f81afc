"""Draft methods text and checklists, generated from the configuration and released tables."""
