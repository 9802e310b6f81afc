"""Python API for model development and validation, using the same steps as the workflow."""
