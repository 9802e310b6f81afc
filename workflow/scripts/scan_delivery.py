from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.extract.sources import open_record_source
    from chariot.study.step_configs import DerivationConfig

    config = graph.get_config(snakemake.wildcards.run, DerivationConfig)
    source = open_record_source(
        config, config.data.records_location or Path(snakemake.params.delivery)
    )
    parts = snakemake.params.parts
    if isinstance(parts, int):  # the job count, for generated files; assign them round-robin
        parts = source.parts[int(snakemake.wildcards.batch) :: parts]
    source.scan_parts(parts, Path(snakemake.output.scan), snakemake.threads)
