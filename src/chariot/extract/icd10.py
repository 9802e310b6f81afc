"""Normalisation of ICD-10 codes."""

import re


def normalize_icd10(text: str) -> str | None:
    """Return the first three or four characters without punctuation, or None if not ICD-10."""
    match = re.match(r"[A-Z]\d\d\d?", re.sub(r"[^A-Z0-9]", "", text.upper()))
    return match[0] if match else None
