"""Internal, external and counterfactual validation of a fitted model."""
