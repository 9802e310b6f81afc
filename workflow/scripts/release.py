from pathlib import Path

from chariot.workflow.jobs import job_context

with job_context(snakemake) as graph:
    from chariot.cohort.prepared import PreparedCohort
    from chariot.pipeline.step import MAIN
    from chariot.pipeline.storage.models import load_models
    from chariot.report.provenance import build_provenance, load_digests
    from chariot.report.publishing import write_release
    from chariot.tables import load_result_tables
    from chariot.targets import TARGETS, get_report_spec
    from chariot.workflow.runs import get_target

    study = graph.runs[snakemake.params.of_run]
    inputs = snakemake.input
    target = snakemake.params.target
    report_spec = get_report_spec(target)
    target_config = get_target(target).parse_config(study) if target in TARGETS else None
    provenance = build_provenance(
        study,
        load_digests(inputs.digests, target_config),
        {target: target_config} if target_config else {},
    )
    models = {
        name: model for path in inputs.models for name, model in load_models(Path(path)).items()
    }
    write_release(
        report_spec,
        load_result_tables(inputs.summaries, report_spec.tables),
        models,
        study,
        [
            PreparedCohort.from_directory(Path(path, name))
            for path in inputs.prepared
            for name in study.groups
        ],
        provenance,
        Path(snakemake.output.report).parent,
        snakemake.threads,
        other_releases=TARGETS,
        main_study=graph.runs[MAIN] if target in TARGETS else None,
    )
