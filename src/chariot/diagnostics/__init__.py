"""Checks of the assumptions that are particular to Cox models."""
