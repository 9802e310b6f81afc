"""Templates for the generated text of a report."""
