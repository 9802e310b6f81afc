"""`develop`, `validate` and `run_target`, which configure a study and run it in memory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from chariot.analyses.preflight import validate_model_config
from chariot.api.results import Results
from chariot.api.target_results import TargetResults
from chariot.cohort.inputs.preparation import CohortTables
from chariot.cohort.inputs.type_inference import infer_predictors
from chariot.errors import InputError, raise_if_errors
from chariot.io.formats import TableOrPath, open_source
from chariot.models.adapters import AdapterOptions, adapt_model
from chariot.models.horizons import Horizons, parse_horizons
from chariot.models.loading import load_external_model, load_file_or_score
from chariot.models.study_model import StudyModel
from chariot.models.validation_config import build_model_config, list_default_horizons
from chariot.names import normalize_header
from chariot.pipeline.graph import JobGraph
from chariot.pipeline.main_steps import prepare_cohort
from chariot.pipeline.runners import MemoryRunner
from chariot.pipeline.step import MAIN
from chariot.progress import enable_progress_logging
from chariot.stats.coercion import to_data_frame
from chariot.stats.formula.formula import parse_formula
from chariot.study import StudyConfig
from chariot.study.analysis import ImputationConfig, ValidationConfig, WeightingConfig
from chariot.study.base import Overrides, merge_config
from chariot.study.cohort import DataConfig, Predictor
from chariot.study.loading import EXPECTED_MAPPING_MESSAGE, load_study, parse_section
from chariot.targets import TARGETS
from chariot.validation.external import (
    validate_model_compatibility,
)
from chariot.workflow.checks import check_run
from chariot.workflow.runs import RunConfigs, get_reported_run, get_target

IN_MEMORY_PATH = Path("(in memory)")  # placeholder path of a data frame in the configuration
# Parameters of other chariot functions, and the equivalent configuration sections.
ARGUMENT_HINTS = {
    "time": 'data={"columns": {"time": NAME}}',
    "event": 'data={"columns": {"event": NAME}}',
    "years": 'validation={"years": [5]}',
    "horizon": 'validation={"years": [5]}',
}


@enable_progress_logging()
def develop(
    patients: TableOrPath,
    formula: str,
    changes: TableOrPath | None = None,
    visits: TableOrPath | None = None,
    **sections: Any,
) -> Results:
    """Develop a Cox model and validate it internally, as ``chariot run`` does.

    Parameters
    ----------
    patients : DataFrame, str or Path
        One row per patient, with the columns ``time`` and ``event`` and the predictors.
    formula : str
        Model terms, such as ``"rcs(age, 3) + sbp"``. Unless ``predictors`` is given, column types
        are inferred from the values. The reference level of a categorical variable is the first
        level of a pandas categorical, and otherwise the most frequent level.
    changes : DataFrame, str or Path, optional
        Treatment changes during follow-up.
    visits : DataFrame, str or Path, optional
        Predictor values at follow-up visits.
    **sections
        Configuration sections that override the generic defaults, such as
        ``validation={"years": [5]}``.

    Returns
    -------
    Results
        The fitted model and its validation, which is computed on first access.

    Raises
    ------
    InputError
        If the formula, the configuration or the data are invalid.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(1)
    >>> age = rng.uniform(40, 80, 3000)
    >>> years = rng.exponential(np.exp(6 - 0.05 * age))
    >>> patients = pd.DataFrame({"age": age, "time": years.clip(max=8), "event": years < 8})
    >>> results = develop(patients, "age", data={"time_unit": "years"}, validation={"years": [5]})
    >>> round(float(results.model.equations["all"].coefficients[0]), 2)
    0.05
    """
    _check_sections(sections)
    parse_formula(formula)
    config = merge_config(sections, {"model": {"formula": formula}})
    study, tables = _configure_study((patients, changes, visits), config, declared_predictors=[])
    return Results(MAIN, _start_runner(JobGraph({MAIN: study}), tables))


@enable_progress_logging()
def validate(
    model: Any,
    patients: TableOrPath,
    changes: TableOrPath | None = None,
    years: Horizons | None = None,
    *,
    model_time_unit: str | None = None,
    **sections: Any,
) -> Results:
    """Validate a model on external data without refitting, as ``chariot run external`` does.

    Parameters
    ----------
    model : object
        A chariot model or the path of its file; a published score's name, such as ``"score2"``; a
        `CoxFit`; a fitted scikit-survival, lifelines or scikit-learn model or pipeline; or any
        object with ``predict_risk(data, horizon_days)``.
    patients : DataFrame, str or Path
        One row per patient, with the columns ``time`` and ``event`` and the predictors.
    changes : DataFrame, str or Path, optional
        Treatment changes during follow-up.
    years : float, str or list of these, optional
        Prediction horizons, in years or with a unit, such as ``"30 days"``. Defaults to whichever
        of 5 and 10 the model covers, or to its longest horizon if it covers neither. A classifier
        needs one horizon, unless there is no ``time``.
    model_time_unit : {"days", "weeks", "months", "years"}, optional
        The unit of the times to which a `CoxFit`, scikit-survival or lifelines model was fitted.
        Defaults to ``data.time_unit``, provided that the longest follow-up times in the training
        data and in `patients` differ by at most a factor of 3.
    **sections
        Configuration sections that override the defaults, such as ``validation={"years": [5]}``.

    Returns
    -------
    Results
        The model and its external validation.

    Raises
    ------
    InputError
        If the configuration or the data are invalid or incompatible with `model`.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from chariot import develop
    >>> rng = np.random.default_rng(1)
    >>> age = rng.uniform(40, 80, 6000)
    >>> days = rng.exponential(365 * np.exp(6 - 0.05 * age))
    >>> patients = pd.DataFrame({"age": age, "time": days.clip(max=2500), "event": days < 2500})
    >>> model = develop(patients[:3000], "age").model
    >>> measures = validate(model, patients[3000:]).measures.set_index("measure")
    >>> bool(measures.lower["slope"] < 1 < measures.upper["slope"])
    True
    """
    _check_sections(sections)
    if years is not None:
        horizons = sorted(parse_horizons(years))
        sections = merge_config(sections, {"validation": {"years": horizons}})
    if isinstance(model, str | os.PathLike):
        sections = merge_config(sections, {"external": {"model": model}})
    saved_model, patients = _resolve_model(model, patients, sections, model_time_unit)
    model_config: Overrides = build_model_config(saved_model) | {
        "imputation": {"timing": "before_split"},  # every patient is a validation patient
        "validation": {"years": list_default_horizons(saved_model)},
    }
    config = merge_config(model_config, sections)
    study, tables = _configure_study(
        (patients, changes, None), config, declared_predictors=model_config["predictors"]
    )
    raise_if_errors(validate_model_compatibility(saved_model, study))
    results = Results("external", _start_runner(JobGraph({"external": study}), tables, saved_model))
    results.measures  # noqa: B018  (validate now, so that unsuitable data raise an error here)
    return results


@enable_progress_logging()
def run_target(
    name: str,
    patients: TableOrPath | None = None,
    formula: str | None = None,
    changes: TableOrPath | None = None,
    visits: TableOrPath | None = None,
    **sections: Any,
) -> TargetResults:
    """Run an optional analysis in memory, as ``chariot run NAME`` does.

    Parameters
    ----------
    name : str
        One of "competing_risks", "external", "learners", "lifetime", "scores", "sensitivity",
        "simulation" and "uncertainty".
    patients : DataFrame, str or Path
        One row per patient, as for `chariot.develop`. "simulation" generates its own data, and
        ignores this and `formula`.
    formula : str
        The terms of the study's model, as for `chariot.develop`. A column that only the analysis's
        own settings use must be declared in ``predictors``.
    changes : DataFrame, str or Path, optional
        Treatment changes during follow-up.
    visits : DataFrame, str or Path, optional
        Predictor values at follow-up visits.
    **sections
        Configuration sections that override the defaults, including the analysis's own, such as
        ``lifetime={"to_age": 90}``.

    Returns
    -------
    TargetResults
        The analysis's tables and any model. For "external" it is a `Results`, as from
        `chariot.validate`.

    Raises
    ------
    InputError
        If `name`, the formula, the configuration or the data are invalid.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(1)
    >>> age = rng.uniform(40, 80, 3000)
    >>> days = rng.exponential(365 * np.exp(6 - 0.05 * age))
    >>> patients = pd.DataFrame({"age": age, "time": days.clip(max=4000), "event": days < 4000})
    >>> ridge = {"name": "ridge", "label": "Ridge", "settings": {"model": {"penalty": "ridge"}}}
    >>> results = run_target("sensitivity", patients, "age", sensitivity={"variations": [ridge]})
    >>> results.tables["comparison"].variation.unique().tolist()
    ['The study', 'Ridge']
    """
    if name not in TARGETS:
        raise InputError(f"name: there is no target {name!r}; choose from {', '.join(TARGETS)}")
    _check_sections(sections, name)
    target = get_target(name)
    tables = None
    if target.generates_data:
        study = load_study(sections)
    elif patients is None or formula is None:
        raise InputError(f"the target {name} requires both `patients` and `formula`")
    else:
        parse_formula(formula)
        config = merge_config(sections, {"model": {"formula": formula}})
        study, tables = _configure_study(
            (patients, changes, visits), config, declared_predictors=[]
        )
    # A run is the main study (`MAIN`) or a variant of it. `tables[0]` is the patient table.
    runs = RunConfigs(study, tables[0] if tables else None)
    required_runs = target.list_required_runs(study)
    for run in required_runs:
        # Skip the main study's data check, because it requires enough events for disclosure
        # control. Results in memory are not subject to that.
        raise_if_errors(check_run(runs, run, with_data=run != MAIN, tables=tables).errors)
    run_names = [MAIN, *required_runs, get_reported_run(name, runs)]
    graph = JobGraph({run: runs[run] for run in run_names})
    if name == "external":
        return Results(name, _start_runner(graph, tables, load_external_model(runs[name])))
    return TargetResults(name, _start_runner(graph, tables))


def _start_runner(
    graph: JobGraph, tables: CohortTables | None, model: StudyModel | None = None
) -> MemoryRunner:
    """Return a runner of `graph`, with the cohort of each run prepared from `tables`.

    `model` is the model to validate externally. The runner does not keep `tables`, so later changes
    to a data frame do not affect the results.
    """
    runner = MemoryRunner(graph, {"tables": tables, "model": model})
    for run, study in graph.runs.items():
        if study.data.patients:  # otherwise the run generates its own data
            runner.load_artifact(*graph.list_jobs(prepare_cohort, run))
    del runner.sources["tables"]
    return runner


def _check_sections(sections: Mapping[str, Any], target: str = "external") -> None:
    """Reject keyword arguments that are not configuration sections of the Python API.

    `TARGETS` names the companion analyses, each of which has a section. Of these, only the section
    of `target` is accepted.
    """
    for key, value in sections.items():
        if key in ARGUMENT_HINTS:
            raise InputError(f"{key} is not a configuration section; write {ARGUMENT_HINTS[key]}")
        if key in TARGETS and key != target:
            raise InputError(
                f"{key}: this section is supported only by `chariot run` and "
                f'`chariot.run_target("{key}", ...)`'
            )
        if key in ("synthetic", "extraction"):
            raise InputError(f"{key}: this section is supported only by `chariot run`")
        # `merge_config` would silently replace a non-mapping `value`, so reject it here.
        if key in ("data", "model", "validation", "external") and not isinstance(value, Mapping):
            raise InputError(f"{key}: {EXPECTED_MAPPING_MESSAGE}")


def _configure_study(
    tables: CohortTables, config: Overrides, declared_predictors: list[Overrides]
) -> tuple[StudyConfig, CohortTables]:
    """Return the validated configuration of a study of `tables`, and the tables with patient ids.

    `declared_predictors` have known types. The types of other predictors are inferred from the
    data, unless the user lists the predictors in `config` or inherits them through `extends`.
    """
    paths = {
        name: Path(table) if isinstance(table, str | os.PathLike) else IN_MEMORY_PATH / name
        for name, table in zip(("patients", "changes", "visits"), tables, strict=True)
        if table is not None
    }
    config = merge_config(config, {"data": paths})
    data = parse_section(DataConfig, config["data"], "data")
    patients = _add_missing_ids(tables[0], data, has_linked_tables=len(paths) > 1)
    has_user_predictors = config.get("predictors", declared_predictors) != declared_predictors
    if not has_user_predictors and not config.get("extends"):
        config["predictors"] = [
            *declared_predictors,
            *_infer_undeclared_predictors(patients, config, data, declared_predictors),
        ]
    study = load_study(config)
    raise_if_errors(validate_model_config(study))
    return study, (patients, *tables[1:])


def _add_missing_ids(
    patients: TableOrPath, data: DataConfig, has_linked_tables: bool
) -> TableOrPath:
    """Return `patients`, with row numbers as the patient id `patid` if it is a frame without ids.

    No ids are added if `has_linked_tables`, since a changes or visits table must join on real ids.
    """
    if has_linked_tables or isinstance(patients, str | os.PathLike) or "patid" in data.columns:
        return patients
    frame = to_data_frame(patients, "patients")
    return (
        frame
        if "patid" in map(normalize_header, frame)
        else frame.assign(patid=np.arange(1, len(frame) + 1))
    )


def _infer_undeclared_predictors(
    patients: TableOrPath,
    config: Mapping[str, Any],
    data: DataConfig,
    declared_predictors: list[Overrides],
) -> list[Overrides]:
    """Infer, from the values, the types of the columns that `config` uses but does not declare.

    These are the variables of the model, imputation and weighting formulas, the grouping variables
    (`by`) and the subgroup variables. The result has the format of the `predictors` setting.
    """
    validation = parse_section(ValidationConfig, config.get("validation", {}), "validation")
    formulas = (
        config["model"]["formula"],
        parse_section(ImputationConfig, config.get("imputation", {}), "imputation").auxiliary,
        parse_section(WeightingConfig, config.get("weighting", {}), "weighting").formula or "",
    )
    by = config.get("by", [])
    referenced = [name for text in formulas for name in parse_formula(text).variables]
    referenced += [
        *(by if isinstance(by, list | tuple) else ()),
        *(subgroup.by for subgroup in validation.subgroups),
    ]
    names = [
        name
        for name in dict.fromkeys(referenced)
        if name not in {predictor["name"] for predictor in declared_predictors}
    ]
    source = open_source(patients, ["patid", "time", "event", *names], "patients", data.columns)
    raise_if_errors(
        [error for name in names for error in source.list_missing_column_errors([name])]
    )
    predictors, errors = infer_predictors(source, names, data)
    raise_if_errors(errors)
    return predictors


def _resolve_model(
    model: Any, patients: TableOrPath, sections: Overrides, model_time_unit: str | None
) -> tuple[StudyModel, TableOrPath]:
    """Return `model` as a `StudyModel`, and `patients` with any recoding that it needs."""
    if isinstance(model, StudyModel):
        return model, patients
    data = parse_section(DataConfig, sections.get("data", {}), "data")
    if isinstance(model, str | os.PathLike):

        def has_column(name: str) -> bool:
            return name in open_source(patients, [name], "patients", data.columns).columns

        return load_file_or_score(Path(model), has_column), patients
    validation = parse_section(ValidationConfig, sections.get("validation", {}), "validation")
    options = AdapterOptions(
        data=data,
        years=validation.years if "years" in validation.model_fields_set else (),
        predictors=[
            parse_section(Predictor, entry, "predictors")
            for entry in sections.get("predictors", ())
        ],
        model_time_unit=model_time_unit,
    )
    return adapt_model(model, _read_with_pandas(patients), options)


def _read_with_pandas(patients: TableOrPath) -> pd.DataFrame:
    """Return `patients` as a DataFrame, reading a file with pandas's default column types.

    A model from another library was probably trained on those types.
    """
    if not isinstance(patients, str | os.PathLike):
        return to_data_frame(patients, "patients")
    path = Path(patients)
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    if path.suffix not in readers or not path.is_file():
        raise InputError(f"patients: {path} is not a .csv or .parquet file; pass a DataFrame")
    return readers[path.suffix](path)
