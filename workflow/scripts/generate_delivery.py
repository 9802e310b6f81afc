from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.study.step_configs import GeneratorConfig
    from chariot.synthetic.delivery import write_delivery
    from chariot.synthetic.omop import write_omop

    synthetic = graph.get_config(snakemake.wildcards.run, GeneratorConfig).synthetic
    write = write_omop if synthetic.write == "omop" else write_delivery
    write(synthetic, snakemake.output.delivery, snakemake.threads)
