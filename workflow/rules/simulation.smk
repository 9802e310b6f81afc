"""Simulation study. Each scenario is a run that generates its own cohorts with known truth."""

SIMULATION = get_target("simulation").parse_config(STUDY)


rule simulation:
    """Measure the bias and coverage of three methods, in results/release/simulation/."""
    input:
        "results/release/simulation/report.html",


rule simulate_repeats:
    """Generate and analyse one batch of a scenario's cohorts."""
    output:
        **get_step_outputs("simulate_repeats"),
    log:
        "logs/simulate_repeats/{run}/{batch}.log",
    params:
        key=track_step("simulate_repeats"),
    resources:
        mem_mb=lambda wildcards: 700
        + getattr(SIMULATION, "people" if int(wildcards.batch) else "reference_people") // 300,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"


rule summarise_repeats:
    """Summarise one scenario's bias and coverage."""
    input:
        unpack(get_step_inputs("summarise_repeats")),
    output:
        **get_step_outputs("summarise_repeats"),
    log:
        "logs/summarise_repeats/{run}.log",
    params:
        key=track_step("summarise_repeats"),
    resources:
        mem_mb=600,
    conda:
        CONDA_ENVIRONMENT
    script:
        "../scripts/run_step.py"
