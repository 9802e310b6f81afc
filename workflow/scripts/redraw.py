from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake):
    from chariot.pipeline.step import MAIN
    from chariot.report.publishing import rerender_release
    from chariot.targets import TARGETS, get_report_spec

    rerender_release(
        Path("results/release"),
        lambda name: get_report_spec(name or MAIN),
        TARGETS,
        snakemake.threads,
    )
