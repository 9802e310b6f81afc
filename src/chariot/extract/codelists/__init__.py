"""Reading codelists and resolving them against a data source."""
