"""Support code for the Snakemake rules and their scripts."""
