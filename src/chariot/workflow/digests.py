"""Hashes of source code, so that Snakemake reruns a rule when the code that it uses changes."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from chariot.files import PACKAGE_DIRECTORY, RESOURCE_DIRECTORY
from chariot.pipeline.step import Step
from chariot.study.base import FrozenModel
from chariot.study.step_configs import SelectedConfig

IMPORT_PATTERN = re.compile(r"^\s*from chariot([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# A function or class that is named as "module:name", to be imported when it is first used.
LAZY_IMPORT_PATTERN = re.compile(r'"chariot([\w.]*):(\w+)"')

# Imports of these modules are not followed: they reach every configuration section or file format,
# and each rule hashes only those that it uses.
LEAF_MODULES = {
    PACKAGE_DIRECTORY / "study" / "__init__.py",
    PACKAGE_DIRECTORY / "study" / "step_configs.py",
    PACKAGE_DIRECTORY / "pipeline" / "step.py",
    PACKAGE_DIRECTORY / "workflow" / "jobs.py",
    PACKAGE_DIRECTORY / "workflow" / "runs.py",
}


@cache
def hash_source(script: str, *modules: str) -> str:
    """Hash a workflow script, the modules that it imports transitively, and their data files.

    `modules` are the paths, such as "report/study.py", of modules that it imports dynamically.
    """
    return _hash_with_dependencies(
        [
            RESOURCE_DIRECTORY / "workflow" / "scripts" / script,
            *(PACKAGE_DIRECTORY / module for module in modules),
        ]
    )


@cache
def hash_step_source(step: Step) -> str:
    """Hash a step's function, the modules that it imports, and those that store its artifacts."""
    source = inspect.getsource(step.run)
    functions = [step.artifact_format.save]
    functions += [dependency.artifact_format.load for dependency in step.dependencies]
    paths = _list_imported_files(source + json.dumps(functions))
    paths.append(PACKAGE_DIRECTORY / "pipeline" / "runners.py")
    return hashlib.sha256((source + _hash_with_dependencies(paths)).encode()).hexdigest()[:16]


def hash_config_source(config: object) -> str:
    """Hash the source files that define the sections in a step's `config`, and their imports."""
    return _hash_type_sources(frozenset(_iter_section_types(config)))


def _iter_section_types(value: object) -> Iterator[type]:
    """Yield the class of each configuration section (`FrozenModel`) that `value` contains."""
    if isinstance(value, FrozenModel):
        yield type(value)
    elif isinstance(value, SelectedConfig | tuple):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _iter_section_types(item)


@cache
def _hash_type_sources(classes: frozenset[type]) -> str:
    """Hash the source files that define `classes`, and the files that they import."""
    return _hash_with_dependencies([Path(inspect.getfile(cls)) for cls in classes])


def _hash_with_dependencies(pending_paths: list[Path]) -> str:
    """Return a 16-digit hex hash of the files in `pending_paths` and their transitive dependencies.

    The imports of the files in `LEAF_MODULES` are not followed, because those files import nearly
    the whole package. `pending_paths` is emptied.
    """
    visited = set()
    while pending_paths:
        if (path := pending_paths.pop()) not in visited:
            visited.add(path)
            if path not in LEAF_MODULES:
                pending_paths += _list_dependencies(path)
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in visited)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@cache
def _list_dependencies(path: Path) -> list[Path]:
    """Return the chariot modules that the file `path` imports, and the data files that it names.

    A data file counts if it is in the same directory and its name is in the source.
    """
    if path.suffix != ".py":
        return []
    source = path.read_text(encoding="utf-8")
    data_files = [file for file in path.parent.iterdir() if file.suffix != ".py" and file.is_file()]
    return _list_imported_files(source) + [file for file in data_files if file.name in source]


def _list_imported_files(source: str) -> list[Path]:
    """Return the files of the chariot modules that the Python code `source` imports.

    In `from chariot.a import b`, either `a` or `a.b` may be a module or a package, so each possible
    file is tried.
    """
    candidates = []
    for module, names in IMPORT_PATTERN.findall(source) + LAZY_IMPORT_PATTERN.findall(source):
        module_path = PACKAGE_DIRECTORY.joinpath(*module.split("."))
        for stem in [module_path, *(module_path / name for name in re.findall(r"\w+", names))]:
            candidates += [stem.with_suffix(".py"), stem / "__init__.py"]
    return [file for file in candidates if file.is_file()]
