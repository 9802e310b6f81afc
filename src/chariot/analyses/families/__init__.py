"""Model families. Each has an `Equation` class in `chariot.models`, and an estimator here."""
