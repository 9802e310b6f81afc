from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake):
    from chariot.report.provenance import save_digests
    from chariot.workflow.fingerprints import fingerprint_files

    save_digests(dict(snakemake.input.items()), Path(snakemake.output[0]), fingerprint_files)
