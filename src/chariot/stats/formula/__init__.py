"""Model formulas, model specifications and design matrices."""
