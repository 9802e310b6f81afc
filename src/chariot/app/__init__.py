"""The risk calculator: a web page for consultations, and a JSON prediction endpoint."""
