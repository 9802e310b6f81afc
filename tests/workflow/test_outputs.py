"""Before a job replaces its output directory, any file that the user added must be detected."""

import os
import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from chariot.errors import InputError
from chariot.files import RESOURCE_DIRECTORY
from chariot.pipeline.step import STEPS
from chariot.targets import TARGETS
from chariot.workflow.preflight import OUTPUT_PATTERNS, check_outputs


@pytest.mark.parametrize("is_finished", [True, False], ids=["finished_job", "interrupted_job"])
@pytest.mark.parametrize(
    ("output", "generated_name", "user_name"),
    [
        ("model", "model.json", "model_submitted.json"),
        ("model", "models/level.json", "notes.txt"),
        ("fitted/all", ".partial.split.parquet", "old/split.parquet"),
        ("prepared", "female/patients.parquet", "female/patients_v1.parquet"),
        ("imputed/all/0", "chain0001/cells_bmi.parquet", "chain0001/trace.png"),
        ("summaries/validation/all", "performance.parquet", "performance_v1.parquet"),
        ("summaries/lifetime/all", "risk_by_age.parquet", "risk_by_age.csv"),
        ("scans/0", "observation.0.parquet", "observation.parquet"),
        ("shares/0", ".spill/duckdb_temp_storage-0.tmp", "mine.pickle"),
    ],
)
def test_user_files_are_distinguished_from_outputs_by_name(
    tmp_path, monkeypatch, output, generated_name, user_name, is_finished
):
    """A file with an unexpected name is the user's, and fails the check until it is removed."""
    monkeypatch.chdir(tmp_path)
    directory = Path("results/patient_level/main", output)
    # Snakemake writes its timestamp file when a job finishes.
    for name in (generated_name, user_name, *([".snakemake_timestamp"] if is_finished else [])):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    os.utime(directory / user_name, (0, 0))  # an old modification time must not hide the file
    jobs = [SimpleNamespace(output=[directory], rule=SimpleNamespace(name="job"))]
    with pytest.raises(InputError, match=f"move {re.escape(user_name)}$"):
        check_outputs(jobs)
    (directory / user_name).unlink()
    check_outputs(jobs)


def test_every_kind_of_output_directory_has_a_pattern():
    """Each kind of directory that a rule or a step writes has a pattern for its file names."""
    rules = "".join(
        path.read_text() for path in (RESOURCE_DIRECTORY / "workflow/rules").glob("*.smk")
    )
    # Capture KIND in directory("results/patient_level/NAME/KIND..."). The rules may abbreviate the
    # part before KIND as {RUN}.
    kinds = re.findall(r'directory\(f?"(?:\{RUN\}|results/patient_level/\w+)/(\w+)', rules)
    for target in TARGETS:
        import_module(f"chariot.targets.{target}.steps")  # registers the target's steps
    kinds += [
        step.artifact_path.split("/")[0].removesuffix("_{batch}")
        for step in STEPS.values()
        if step.artifact_path and not step.artifact_path.endswith((".parquet", ".pickle"))
    ]
    assert set(kinds) == OUTPUT_PATTERNS.keys()
