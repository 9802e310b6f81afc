"""Import the CHARIOT authors' fitted model from their RDS files, without requiring R."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rdata
from rdata.parser import RData, RObject

from chariot.errors import InputError, raise_if_errors
from chariot.models.cox import CoxModel, CoxParameters
from chariot.models.equation import DefaultImputer
from chariot.models.study_model import CalendarTime, ModelProvenance, StudyModel
from chariot.stats.formula.model_spec import Basis, ModelSpec
from chariot.study.base import to_horizon_days
from chariot.study.cohort import SEX, Predictor
from chariot.study.loading import load_study

FILE_KINDS = ("fit", "bhaz", "means")
MAX_FILE_BYTES = 100_000_000  # the published files are about 2 MB

R_VARIABLE_NAMES = {
    "IMD": "imd",
    "cortico": "corticosteroids",
    "antipsy": "antipsychotics",
    "int_dis": "intellectual_disability",
    "downs": "downs_syndrome",
}
R_LEVEL_NAMES = {"Non-smoker": "never", "Ex-smoker": "ex", "Absent": "none"}

# `last` is the latest entry date in the authors' cohort, in days since `origin`.
CALENDAR = CalendarTime(variable="caltime", last=5537, origin="2005-01-01")
# Predictors whose development means can replace missing values.
IMPUTABLE_PREDICTORS = ("sbp", "bmi", "nonhdl", "imd")


def import_published_model(directory: Path) -> StudyModel:
    """Build a model from the `fit.*.rds`, `bhaz.*.rds` and `means.*.rds` files of each sex.

    The files contain the Cox fits, baseline hazards and mean offsets. Input ranges and intervention
    effects come from the package's default configuration.
    """
    default_config = load_study()
    equations = {}
    for sex, paths in _find_files(directory).items():
        try:
            equations[sex] = _build_equation(sex, paths, default_config.columns)
        except InputError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            names = ", ".join(path.name for path in paths.values())
            raise InputError(f"{names} do not contain the published model ({error})") from None
    used_variables = {SEX.name}.union(*(equation.variables for equation in equations.values()))
    return StudyModel(
        title="CHARIOT, as published by Pate et al. (2025)",
        source=ModelProvenance(
            description="CPRD Aurum, June 2021: the authors' own fit",
            synthetic=False,
            extends_chariot=True,
        ),
        predictors=tuple(
            column for name, column in default_config.columns.items() if name in used_variables
        ),
        calendar=CALENDAR,
        offsets=default_config.model.log_hazard_ratios,
        interventions=default_config.interventions,
        equations=equations,
    )


def _find_files(directory: Path) -> dict[str, dict[str, Path]]:
    """Return the RDS paths by sex and file kind, from `directory` or its direct subdirectories."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    paths_by_sex: dict[str, dict[str, Path]] = {sex: {} for sex in SEX.levels}
    errors = []
    for sex in SEX.levels:
        for kind in FILE_KINDS:
            pattern = f"{kind}.*.{sex}.rds"
            matches = sorted(directory.glob(pattern)) or sorted(directory.glob(f"*/{pattern}"))
            if len(matches) == 1:
                paths_by_sex[sex][kind] = matches[0]
            else:
                errors.append(f"{directory} has {len(matches)} files named {pattern}; expected 1")
    raise_if_errors(errors)
    return paths_by_sex


def _read_rds(path: Path) -> tuple[RData, Any]:
    """Return the parsed R object tree and its conversion to Python objects."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the size limit of {MAX_FILE_BYTES:,} bytes")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # rdata warns about R classes with no Python equivalent
        try:
            tree = rdata.parser.parse_file(path)
            return tree, rdata.conversion.convert(tree)
        except Exception:  # rdata has no specific exception type
            raise InputError(
                f"{path} is not an R data file; download the raw file, not its web page"
            ) from None


def _build_equation(sex: str, paths: dict[str, Path], predictors: dict[str, Predictor]) -> CoxModel:
    """Convert one sex's R `coxph` fits, one per imputation, to a `CoxModel` at 10 years.

    `paths` has the RDS files of the fits, the baseline hazards and the means of the offset terms.
    """
    tree, fits = _read_rds(paths["fit"])
    _, hazards = _read_rds(paths["bhaz"])
    _, offset_means = _read_rds(paths["means"])
    specs = [
        _build_spec(fit, node, predictors)
        for fit, node in zip(fits, tree.object.value, strict=True)
    ]
    spec, *other_specs = specs
    if any(other.model_dump() != spec.model_dump() for other in other_specs):
        raise ValueError("the imputations have different model terms")
    # R's baseline hazard is for a patient with the mean of every column and the mean offset, so
    # `centre` is that patient's linear predictor. `mean_offsets` has one value per imputation.
    mean_offsets = np.sum([np.concatenate(means) for means in offset_means.values()], axis=0)
    column_means = dict(
        zip(spec.column_names, np.mean([fit["means"] for fit in fits], axis=0), strict=True)
    )
    return CoxModel(
        group={SEX.name: sex},
        terms=spec,
        days=(to_horizon_days(10),),
        fits=tuple(
            CoxParameters(
                coefficients=fit["coefficients"].values.tolist(),
                covariance=fit["var"][np.tril_indices_from(fit["var"])].tolist(),
                centre=fit["means"].values @ fit["coefficients"].values + offset,
                hazard=hazard.tolist(),
            )
            for fit, hazard, offset in zip(fits, hazards, mean_offsets, strict=True)
        ),
        # The predictor means that replace missing values at prediction time.
        typical=DefaultImputer(
            values={name: (column_means[name],) for name in IMPUTABLE_PREDICTORS}
        ),
    )


def _build_spec(
    fit: dict[str, Any], parse_tree: RObject, predictors: dict[str, Predictor]
) -> ModelSpec:
    """Build the design matrix specification from an R `coxph` fit's knots, levels and names.

    `fit` is the R object converted to Python. `parse_tree` is its parse tree, which has the knots.
    A coefficient name such as `age':sbp` is a product of components (spline or indicator columns).
    R marks a spline's second and later components with primes.
    """
    bases = []
    components_by_r_name: dict[str, str] = {}
    # `predvars` has an R call per variable. A spline's call is `rcs(variable, parms = knots)`.
    calls = fit["terms"].attributes["predvars"].elements
    spline_variables = [
        call.elements[1] for call in calls if "parms" in getattr(call, "elements", ())
    ]
    for r_name, knots in zip(spline_variables, _iter_knots(parse_tree), strict=True):
        bases.append(
            Basis(variable=predictors[R_VARIABLE_NAMES.get(r_name, r_name)].name, knots=knots)
        )
        components_by_r_name |= {
            r_name + "'" * index: component for index, component in enumerate(bases[-1].components)
        }
    # `xlevels` has the levels of each categorical variable, including the binary ones.
    for r_name, r_levels in fit["xlevels"].items():
        predictor = predictors[R_VARIABLE_NAMES.get(r_name, str(r_name))]
        levels = tuple(R_LEVEL_NAMES.get(level, level.lower()) for level in r_levels)
        if levels != (predictor.levels or ("none", "present")):
            raise ValueError(f"{r_name} has unexpected levels")
        bases.append(Basis(variable=predictor.name, levels=predictor.levels))
        # Match from the end, because a binary variable has no component for the level "Absent".
        for level, component in zip(r_levels[::-1], bases[-1].components[::-1], strict=False):
            components_by_r_name[r_name + level] = component
    # Strip the spline call, `rms::rcs(...)`, that R puts before each spline column's name.
    coefficient_names = fit["coefficients"]["dim_0"].values  # rdata stores R's names as "dim_0"
    names = (re.sub(r"rms::rcs\(.*?\)+", "", name) for name in coefficient_names)
    columns = (
        tuple(components_by_r_name[component] for component in name.split(":")) for name in names
    )
    return ModelSpec(bases=tuple(bases), columns=tuple(columns))


def _iter_knots(node: Any) -> Iterator[tuple[float, ...]]:
    """Yield the knots (`parms` argument) of each `rcs` spline in the parse tree of an R object.

    The raw tree is searched recursively because its conversion to Python drops the knots.
    """
    if not isinstance(node, RObject):
        return
    if node.tag is not None and rdata.conversion.convert(node.tag) == "parms":
        yield tuple(node.value[0].value.tolist())
    children = node.value if isinstance(node.value, list | tuple) else ()
    for child in (*children, node.attributes):
        yield from _iter_knots(child)
