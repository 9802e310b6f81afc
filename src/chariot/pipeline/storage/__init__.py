"""The files in which the workflow passes artifacts from one step to another."""
