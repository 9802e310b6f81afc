"""External validation of a saved model on new data."""
