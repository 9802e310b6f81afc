"""Configuration, paths, and the input, params and resource functions shared by all rules."""

import sys
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

from chariot.errors import InputError
from chariot.files import RESOURCE_DIRECTORY
from chariot.pipeline.graph import serialize_key
from chariot.pipeline.step import RUN_DIRECTORY as RUN, Job
from chariot.startup import configure_gc
from chariot.study.step_configs import GeneratorConfig, SourceConfig
from chariot.targets import TARGETS, get_step, list_released_jobs
from chariot.workflow.configuration import load_directory_study
from chariot.workflow.runs import RunConfigs, get_reported_run, get_target
from chariot.workflow.digests import hash_config_source, hash_source, hash_step_source
from chariot.workflow.messages import print_failures, print_findings
from chariot.workflow.fingerprints import fingerprint_files
from chariot.workflow.metadata import rerun_jobs_without_metadata
from chariot.workflow.preflight import lock_directory, run_preflight_checks
from chariot.workflow.releases import list_missing_files
from chariot.workflow.resources import (
    MAX_THREADS,
    MIN_PATIENTS_FOR_THREADS,
    count_parquet_rows,
    get_usable_memory_mb,
)

configure_gc()
rerun_jobs_without_metadata()
try:
    # Reread the files, since Snakemake deep-merges definitions that chariot replaces entirely.
    STUDY = load_directory_study(Path(), workflow.configfiles, workflow.config_settings.config)
    RUNS = RunConfigs(STUDY)  # the main study's settings, and each optional analysis's variants
except InputError as error:
    sys.exit(f"Error in the configuration: {error}")
GRAPH = RUNS.build_graph()
config.clear()
config.update(STUDY.model_dump())  # jobs use these settings even if the files are edited later

# `nodes` is set only on a cluster. Snakemake does not expose the executor at parse time.
IS_LOCAL_RUN = workflow.resource_settings.nodes is None and not workflow.remote_exec
if IS_LOCAL_RUN and "mem_mb" not in workflow.global_resources:
    workflow.register_resource("mem_mb", get_usable_memory_mb())

START_TIME = time.time()
CONDA_ENVIRONMENT = str(RESOURCE_DIRECTORY / "environment.yml")


wildcard_constraints:
    run=r"\w+",
    group=r"\w+",
    batch=r"\d+",
    target=r"\w+",


onstart:
    lock_directory(Path(".snakemake"))
    run_preflight_checks(workflow.dag.needrun_jobs(), RUNS)


onsuccess:
    print_findings(workflow.dag.finished_jobs, log)


onerror:
    print_failures(Path("logs"), START_TIME, log)


def get_step_inputs(name):
    """Return an input function that lists the artifacts that step `name` reads, by their step."""

    def get_inputs(wildcards):
        paths = defaultdict(list)
        for job in GRAPH.list_compared_jobs(Job.from_wildcards(get_step(name), wildcards)):
            for dependency in GRAPH.list_dependencies(job):
                paths[dependency.step.name].append(str(dependency.paths["artifact"]))
        return paths

    return get_inputs


def get_step_outputs(name):
    """Return the output paths of step `name`. A path with no file extension is a directory."""
    return {
        kind: pattern if Path(pattern).suffix else directory(pattern)
        for kind, pattern in get_step(name).path_patterns.items()
    }


def track_step(name):
    """Return a params function that reruns step `name` if its settings, argument or code change."""
    step = get_step(name)

    def get_key(wildcards):
        job = Job.from_wildcards(step, wildcards)
        keys = [serialize_config(other.run, step.config_type) for other in GRAPH.list_compared_jobs(job)]
        return [keys, serialize_key(GRAPH.get_argument(job)), hash_step_source(step)]

    return get_key


def track_config(config_type):
    """Return a params function that reruns a rule when the settings in `config_type` change."""
    return lambda wildcards: serialize_config(wildcards.run, config_type)


@cache
def serialize_config(run, config_type):
    """Return the settings of `run` that `config_type` declares, and a hash of their source code."""
    return GRAPH.get_key(run, config_type) + hash_config_source(GRAPH.get_config(run, config_type))


def track_files(list_files):
    """Return a params function that reruns a rule when the content of a listed file changes."""
    return lambda wildcards: fingerprint_files(
        path for path in list_files(wildcards) if isinstance(path, Path) and path.is_file()
    )


def list_user_tables(wildcards):
    """Return the paths of the user's patients, changes and visits tables; None if not set."""
    data = RUNS[wildcards.run].data
    return [data.patients, data.changes, data.visits]


def get_delivery_location(run):
    """Return the location of the raw health records of `run`, a named study configuration.

    This is the user's path or database URL (without its password), or else the directory of the
    synthetic records.
    """
    return (
        RUNS[run].data.records_name
        or f"data/synthetic/{GRAPH.find_equivalent_run(run, GeneratorConfig)}/delivery"
    )


def get_cohort_tables(wildcards):
    """Return a run's patients, changes and visits paths: user-supplied, extracted or generated."""
    run, names = wildcards.run, ("patients", "changes", "visits")
    if RUNS[run].data.patients:
        paths = {name: str(path) for name in names if (path := getattr(RUNS[run].data, name))}
        for name, path in paths.items():
            if not Path(path).exists():
                sys.exit(f"Error: data.{name}: there is no file {path}")
        return paths
    if RUNS[run].is_extracted:
        directory_path = get_cohort_directory(run)
    else:
        directory_path = f"data/synthetic/{GRAPH.find_equivalent_run(run, GeneratorConfig)}/tables"
    return {name: f"{directory_path}/{name}.parquet" for name in names}


def get_cohort_directory(run):
    """Return the directory of the tables extracted for `run`, or for an earlier identical run."""
    return f"{RUN}/cohort".format(run=GRAPH.find_equivalent_run(run, SourceConfig))


def get_target_name(wildcards):
    """Return the optional analysis (workflow target) being released, or "main" for the study."""
    return wildcards.get("target", "main")


def list_target_jobs(wildcards):
    """Return the jobs whose outputs the requested workflow target releases."""
    try:
        return list_released_jobs(get_target_name(wildcards), RUNS)
    except InputError as error:  # an optional analysis's modified settings are first checked here
        sys.exit(f"Error {error}")


def list_summaries(wildcards):
    """Return the paths of all result tables to release for the requested workflow target.

    The releases of the main study and of external validation also describe any cohort extraction.
    """
    paths = [str(job.paths["tables"]) for job in list_target_jobs(wildcards) if job.step.tables_path]
    target = get_target_name(wildcards)
    if target in ("main", "external") and RUNS[target].is_extracted:
        names = ("cohort_flow", "data_quality", "codelists")
        return [f"{get_cohort_directory(target)}/{name}.parquet" for name in names] + paths
    return paths


def list_model_directories(wildcards):
    """Return the directories of the models to release for the requested workflow target."""
    jobs = list_target_jobs(wildcards)
    return [str(job.paths["artifact"]) for job in jobs if job.step.saves_models]


def get_release_run(wildcards):
    """Return the name of the run that the requested workflow target's report describes."""
    return get_reported_run(get_target_name(wildcards), RUNS)


def get_run_inputs(wildcards):
    """Return the paths of a study's input data: cohort tables, and raw records that are files."""
    study = RUNS[wildcards.run]
    is_on_disk = study.is_extracted and isinstance(study.data.records_location, Path | None)
    delivery = {"delivery": get_delivery_location(wildcards.run)} if is_on_disk else {}
    return delivery | get_cohort_tables(wildcards)


def list_digest_files(wildcards):
    """Return a one-element list with the path of the file of input data checksums.

    The list is empty for a workflow target that generates its own data, such as a simulation study.
    """
    if (
        get_target_name(wildcards) in TARGETS
        and get_target(get_target_name(wildcards)).generates_data
    ):
        return []
    return expand(
        f"{RUN}/digests.json",
        run=GRAPH.find_equivalent_run(get_release_run(wildcards), SourceConfig),
    )


def list_prepared_cohorts(wildcards):
    """Return a one-element list with the directory of the cohort that a report describes.

    The release step counts that cohort's patients in each category. The list is empty for a
    workflow target that generates its own data.
    """
    (job,) = GRAPH.list_jobs(get_step("prepare_cohort"), get_release_run(wildcards))
    return [str(job.paths["artifact"])] if list_digest_files(wildcards) else []


def serialize_release_settings(wildcards):
    """Return the rerun key of a release: every setting, since its report records them all.

    The main study's split and horizons are added, since disclosure control of every release allows
    for them.
    """
    main = RUNS["main"]
    return serialize_key([RUNS[get_release_run(wildcards)], main.split, main.validation.years])


def hash_report_source(wildcards):
    """Hash the code that writes the requested report, so that editing it rebuilds the report."""
    target = get_target_name(wildcards)
    return hash_source(
        "release.py", "report/study.py" if target == "main" else f"targets/{target}/report.py"
    )


def count_group_patients(wildcards, input):
    """Return the number of patients in the job's group, or 0 if it is not yet prepared."""
    return count_parquet_rows(f"{input.prepare_cohort[0]}/{wildcards.group}/patients.parquet")


def get_group_threads(wildcards, input):
    """Return a job's thread count. Cores are divided among groups, which run concurrently."""
    if not IS_LOCAL_RUN:
        return MAX_THREADS
    if 0 < count_group_patients(wildcards, input) < MIN_PATIENTS_FOR_THREADS:
        return 1
    return min(max((workflow._cores or 1) // len(RUNS[wildcards.run].groups), 1), MAX_THREADS)


def build_memory_estimator(base_mb, bytes_per_patient):
    """Return a function that estimates a job's MB from its patient and predictor counts.

    `bytes_per_patient` applies to at most 32 predictors, and is scaled up in proportion for more.
    """

    def estimate_mb(wildcards, input):
        predictor_factor = max(len(RUNS[wildcards.run].predictors) / 32, 1)
        return int(
            base_mb
            + count_group_patients(wildcards, input) * bytes_per_patient * predictor_factor / 1e6
        )

    return estimate_mb
