"""Performance metrics for predicted risks, with their result tables and plots."""
