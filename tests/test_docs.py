"""The manual's links resolve, and its configurations, commands and examples work as written.

Each page runs in a directory that contains the input files that it mentions. `make test-long` runs
each `chariot run` as a dry run, and `make test-slow` executes it on a small cohort.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from chariot.files import RESOURCE_DIRECTORY
from chariot.study.loading import load_study
from chariot.synthetic.omop import write_omop
from chariot.targets import get_report_spec

DOCS_DIRECTORY = RESOURCE_DIRECTORY / "docs"
DOCS_PAGES = sorted(
    path
    for path in DOCS_DIRECTORY.rglob("*")
    if path.suffix in {".md", ".rst"} and not path.is_relative_to(DOCS_DIRECTORY / "_build")
)
MANUAL_PAGES = [RESOURCE_DIRECTORY / "README.md", *DOCS_PAGES]
LINK_CHECKED_PAGES = [
    *MANUAL_PAGES,
    RESOURCE_DIRECTORY / "CHANGELOG.md",
    RESOURCE_DIRECTORY / "codelists/README.md",
]
RELATIVE_LINK_PATTERN = r"\]\((?!https:)([^)#]*)#?([^)]*)\)"  # captures the path and the anchor
SMALL_CONFIG = {
    "synthetic": {"people": 12_000, "hazard_multiplier": 4},
    "imputation": {"chains": 2, "iterations": 2},
    "bootstrap": {"samples": 2},
    "simulation": {
        "reference_people": 10_000,
        "scenarios": [{"name": "a", "label": "A", "repeats": 2}],
    },
    "competing_risks": {"samples": 3, "folds": 2},
    "learners": {"preset": {"synthetic": {"people": 8000}}},
}
# Inputs for the prediction and risk score examples. Any other input is set to 0.
EXAMPLE_PERSON = {
    "patid": 1,
    "sex": "male",
    "age": 60,
    "ethnicity": "white",
    "imd": 5,
    "sbp": 140,
    "bmi": 27,
    "nonhdl": 4,
    "smoking": "never",
    "diabetes": "no",
    "height_cm": 175,
    "tc_mmol": 5,
    "hdl_mmol": 1.2,
    "region": "low",
}


def extract_code_blocks(page, *languages):
    """Return the (language, text) of each fenced code block of `page` in one of `languages`."""
    code_blocks = re.findall(
        r"^```([^\s`]+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )
    return [(language, text) for language, text in code_blocks if language in languages]


def list_pages_matching(pattern, pages=MANUAL_PAGES):
    """Return a pytest parameter for each of `pages` whose text matches `pattern`."""
    return [
        pytest.param(page, id=page.relative_to(RESOURCE_DIRECTORY).as_posix())
        for page in pages
        if re.search(pattern, page.read_text())
    ]


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the Markdown headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list_pages_matching(r"\]\(", LINK_CHECKED_PAGES))
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(RELATIVE_LINK_PATTERN, page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_heading_anchors(target), f"{path}#{anchor}"


def test_index_lists_every_page_exactly_once():
    index_page = DOCS_DIRECTORY / "index.md"
    listed_names = [
        line
        for _, toctree in extract_code_blocks(index_page, "{toctree}")
        for line in toctree.splitlines()
        if line and not line.startswith(":")  # a line that starts with ":" is a toctree option
    ]
    expected_names = [
        page.relative_to(DOCS_DIRECTORY).with_suffix("").as_posix()
        for page in DOCS_PAGES
        if page != index_page
    ]
    assert sorted(listed_names) == sorted(expected_names)


@pytest.mark.parametrize("page", list_pages_matching("```yaml"))
def test_yaml_examples_are_valid_configs(page):
    for _, text in extract_code_blocks(page, "yaml"):
        settings = yaml.safe_load(text)
        if "predictors" in settings:
            # The example replaces the default predictors, so turn off the two default settings that
            # refer to them. A page may tell the reader to do this in its text, outside the YAML.
            overrides = {"model": {"calendar_time": None}, "validation": {"subgroups": []}}
            settings = overrides | settings
        if not text.startswith("# codelists/"):  # a codelist definition is not a study config
            assert load_study(settings).title  # `load_study` raises if the settings are invalid


def test_documented_paper_outputs_exist_in_report_specs():
    """Every table and figure that outputs.md lists for a paper is declared by its analysis."""
    text = (DOCS_DIRECTORY / "reference/outputs.md").read_text().split("| Paper, and")[1]
    for row in text.splitlines()[2:]:  # skip the Markdown table's header and separator
        # The table's columns are the analysis's workflow target, the item in the paper, tables and
        # figures. Extract the names in backticks, without any wildcard suffix (`_*`).
        targets, _, tables, figures = (
            re.findall(r"`(\w+?)_?\*?`", cell) for cell in row.split("|")[1:5]
        )
        # A row with no target continues the previous one. The target `all` is the main analysis.
        if targets:
            report_spec = get_report_spec("main" if targets == ["all"] else targets[0])
        assert set(tables) <= {table.name for table in report_spec.tables}, row
        assert set(figures) <= {figure.name for figure in report_spec.figures}, row


class DocsPageRunner:
    """Runs a page's code blocks in order, in `root`, with input files from the completed `study`.

    Unless `execute_jobs` is true, each `chariot run` is a dry run.
    """

    def __init__(self, root, study, run_chariot, execute_jobs):
        self.root = self.working_directory = root
        self._run_chariot = run_chariot
        self._execute_jobs = execute_jobs
        self._patients = pd.read_parquet(
            study.path / "results/patient_level/main/cohort/patients.parquet"
        )
        self._write_input_files(study)

    def _write_input_files(self, study):
        """Create the raw data, codelists and models that the pages assume the reader has.

        They come from the completed `study`, or are simulated.
        """
        root = self.root
        # Raw health records, in CPRD format ("delivery") and in OMOP format.
        shutil.copytree(study.path / "data/synthetic/main/delivery", root / "delivery")
        write_omop(load_study(SMALL_CONFIG).synthetic, root / "omop")
        (root / "earlier").symlink_to(study.path)  # a previous study, for external validation
        # The atrial fibrillation codelist, edh_af. The row whose code is "all" is a total.
        (root / "codelists").mkdir()
        codes = study.read_table("codelists").query("list == 'edh_af' and code != 'all'").code
        codes.rename("medcodeid").to_csv(root / "codelists/edh_af_medcodeid.csv", index=False)
        (root / "small.yaml").write_text(yaml.safe_dump(SMALL_CONFIG))
        for name in ("model.json", "published.json"):
            shutil.copy(study.release / "model.json", root / name)
        self._patients.to_csv(root / "patients.csv", index=False)

    def run_page(self, page):
        """Run the shell and Python blocks, and save each YAML block that starts `# NAME.yaml`."""
        for language, text in extract_code_blocks(page, "yaml", "sh", "python"):
            if language == "sh":
                for line in text.splitlines():
                    self._run_shell_line(shlex.split(line, comments=True))
            elif language == "python":
                self._run_python_block(text)
            elif file_name_match := re.match(r"# (\w+\.yaml)", text):
                (self.working_directory / file_name_match[1]).write_text(text)

    def _run_python_block(self, source):
        """Execute `source` in `root`, with `people` defined as a one-row table of predictors.

        Any cohort column that `EXAMPLE_PERSON` lacks is 0, as is the risk scores' input `smoker`.
        Calendar time (`caltime`) is omitted, so that the model uses its default.
        """
        person = dict.fromkeys([*self._patients.columns, "smoker"], 0) | EXAMPLE_PERSON
        people = pd.DataFrame([person]).drop(columns=["caltime"])
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            exec(source, {"people": people})

    def _run_shell_line(self, argv):
        """Run a `cd` or `chariot` command, and ignore any other.

        Also skip commands that need downloaded files (`import-model`) or a cluster (`--profile`).
        """
        if argv[0] == "cd":
            self.working_directory /= argv[1]
            # The page's later commands expect this input file in the new directory.
            shutil.copy(self.root / "patients.csv", self.working_directory)
        elif argv[:2] == ["chariot", "serve"]:
            self._check_server_starts(argv)
        elif argv[0] == "chariot" and argv[1] != "import-model" and "--profile" not in argv:
            self._run_chariot_command(argv[1:])

    def _check_server_starts(self, argv):
        """Start `chariot serve` on a free port, assert that it prints its URL, and stop it."""
        command = [sys.executable, "-m", *argv, "--port", "0"]
        with subprocess.Popen(
            command, cwd=self.working_directory, stdout=subprocess.PIPE, text=True
        ) as server:
            first_line = server.stdout.readline()
            server.terminate()
        assert "http://127.0.0.1" in first_line

    def _run_chariot_command(self, arguments):
        """Run `chariot` with `arguments`, which may end in `> FILE`, and assert its success."""
        output_file = None
        if ">" in arguments:
            arguments, output_file = arguments[:-2], arguments[-1]
        if arguments[0] == "run":  # run the workflow on a small cohort, for speed
            arguments += ["--configfile", self.root / "small.yaml"]
            if not self._execute_jobs:
                arguments.append("--dry-run")
        process = self._run_chariot(*arguments, cwd=self.working_directory)
        assert process.returncode == 0, f"{arguments}\n{process.stderr[-3000:]}"
        # `--template` prints a CSV header for the manual's reader to fill in, so add a person.
        if "--template" in arguments:
            row = {name: EXAMPLE_PERSON.get(name, 0) for name in process.stdout.strip().split(",")}
            pd.DataFrame([row]).to_csv(self.working_directory / output_file, index=False)


@pytest.mark.long
@pytest.mark.parametrize(
    "execute_jobs",
    [pytest.param(False, id="dry_run"), pytest.param(True, id="executed", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("page", list_pages_matching(r"(?m)^chariot |```python"))
def test_documented_commands_and_examples_succeed(
    page, execute_jobs, small_study, run_chariot, tmp_path
):
    """Run the code blocks of `page`. Unless `execute_jobs`, each `chariot run` is a dry run."""
    DocsPageRunner(tmp_path, small_study, run_chariot, execute_jobs).run_page(page)
