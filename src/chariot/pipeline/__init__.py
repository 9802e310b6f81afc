"""The analysis steps, each declared once, and the runners that execute them in memory or on files.

This package does not import Snakemake. The workflow's rules and the Python API both use it.
"""
