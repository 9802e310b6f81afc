from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.extract.shards import extract_shard
    from chariot.extract.sources import open_record_source
    from chariot.study.step_configs import DerivationConfig

    config = graph.get_config(snakemake.wildcards.run, DerivationConfig)
    extract_shard(
        open_record_source(config, config.data.records_location or Path(snakemake.params.delivery)),
        [Path(scan) for scan in snakemake.input.scans],
        Path(snakemake.output.shard),
        snakemake.threads,
        int(snakemake.wildcards.batch),
        snakemake.params.shard_count,
    )
