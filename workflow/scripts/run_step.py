from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.cohort.prepared import TABLE_NAMES
    from chariot.pipeline.runners import FileRunner
    from chariot.pipeline.step import Job
    from chariot.targets import get_step

    job = Job.from_wildcards(get_step(snakemake.rule), snakemake.wildcards)
    tables = tuple(snakemake.input.get(name) for name in TABLE_NAMES)
    FileRunner(graph, sources={"tables": tables}).run_job(job)
