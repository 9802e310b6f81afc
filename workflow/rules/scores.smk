"""Published scores compared with the study's model, fitted to the same training patients."""

SUPPLIED_SCORE_FILES = [
    score.file for score in get_target("scores").parse_config(STUDY).supplied if score.file
]


rule scores:
    """Validate and refit published scores, in results/release/scores/."""
    input:
        "results/release/scores/report.html",
        expand("results/patient_level/scores/qrisk3/{group}", group=STUDY.groups),


rule compare_scores:
    """Evaluate every score on one group's test patients."""
    input:
        unpack(get_step_inputs("compare_scores")),
        supplied=SUPPLIED_SCORE_FILES,
    output:
        **get_step_outputs("compare_scores"),
    log:
        "logs/compare_scores/{run}/{group}.log",
    params:
        key=track_step("compare_scores"),
        fingerprints=track_files(lambda wildcards: SUPPLIED_SCORE_FILES),
    threads: get_group_threads
    resources:
        mem_mb=build_memory_estimator(700, 900),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule export_qrisk3:
    """Write one group's patient-level inputs for QRISK3, from the first imputation."""
    input:
        unpack(get_step_inputs("export_qrisk3")),
    output:
        **get_step_outputs("export_qrisk3"),
    log:
        "logs/export_qrisk3/{run}/{group}.log",
    params:
        key=track_step("export_qrisk3"),
    resources:
        mem_mb=build_memory_estimator(600, 700),
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
