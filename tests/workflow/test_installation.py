"""A study runs from a package installed outside the checkout, from a wheel or from git."""

import os
import site
import subprocess
import sys
import venv

import pytest

from chariot.files import RESOURCE_DIRECTORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_init_and_study(tmp_path, source):
    """Build a wheel from `source`, install it in a new virtual environment, and run a study."""
    if source == "git" and not (RESOURCE_DIRECTORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{RESOURCE_DIRECTORY.as_uri()}" if source == "git" else RESOURCE_DIRECTORY
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, requirement],
        check=True,
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run(
        [*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True
    )
    # Reuse this environment's dependencies. Python ignores the .pth files in a directory added this
    # way, so the editable install of the checkout stays off sys.path.
    site_packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (site_packages / "libraries.pth").write_text(site.getsitepackages()[0])

    def run_installed(*arguments, directory=tmp_path):
        """Run the installed `chariot` executable in `directory`."""
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(
            [python.with_name("chariot"), *arguments], cwd=directory, env=environment, check=True
        )

    run_installed("init", "study")
    (tmp_path / "small.yaml").write_text("synthetic: {people: 20000}\nimputation: {chains: 2}\n")
    run_installed("run", "--configfile", "../small.yaml", directory=tmp_path / "study")
    assert (tmp_path / "study/results/release/report.html").exists()
    # numba writes its cache index (.nbi) beside the source that it compiled.
    numba_cache_files = list((site_packages / "chariot/stats").rglob("*.nbi"))
    assert numba_cache_files, "the run imported the checkout instead of the installed package"
