"""Specifications of the report's sections: their tables, figures and explanatory text."""
