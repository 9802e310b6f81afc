"""Readers and writers of tabular file formats."""
