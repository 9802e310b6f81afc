from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.extract.pipeline import merge_shards
    from chariot.extract.sources import open_record_source
    from chariot.study.step_configs import DerivationConfig

    config = graph.get_config(snakemake.wildcards.run, DerivationConfig)
    merge_shards(
        open_record_source(config, config.data.records_location or Path(snakemake.params.delivery)),
        [Path(shard) for shard in snakemake.input.shards],
        Path(snakemake.output.patients).parent,
    )
