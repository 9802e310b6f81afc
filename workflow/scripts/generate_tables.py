from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.study.step_configs import GeneratorConfig
    from chariot.synthetic.tables import write_tables

    synthetic = graph.get_config(snakemake.wildcards.run, GeneratorConfig).synthetic
    write_tables(synthetic, Path(snakemake.output.patients).parent, snakemake.threads)
