"""Generator of synthetic cohorts with known counterfactual risks, and of their health records."""
