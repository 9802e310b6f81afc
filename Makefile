# Every target first builds .venv from the versions in requirements.lock.
PYTHON ?= python$(shell cat .python-version)
CORES ?= all
BIN = .venv/bin

.PHONY: run test test-long test-lifelines test-slow lint docs bench install

run: install  ## The CHARIOT study on synthetic data, into results/release/
	$(BIN)/chariot run --cores $(CORES)

PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadgroup

test: install
	$(PYTEST) -m "not long and not slow"

test-long: install  ## Further whole studies, simulations, the calculator in a browser, and the manual's commands
	$(PYTEST) -m "long and not slow"

test-lifelines: install .venv-lifelines/installed  ## Cross-checks against lifelines
	CHARIOT_LIFELINES_ENVIRONMENT=.venv-lifelines $(BIN)/pytest -q tests/lifelines_check

test-slow: install  ## Checks against known truth on millions of people
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakemake --lint

docs: install  ## The manual and the API reference, into docs/_build/index.html
	$(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build

bench: install  ## Needs R for its peers; see docs/reference/performance.md
	$(BIN)/python benchmarks/run.py $(WORK)

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[app,cluster,postgres,docs,dev]"
	touch $@

# lifelines requires pandas 2, so it cannot be installed in .venv.
.venv-lifelines/installed: tests/lifelines_check/requirements.lock .python-version
	$(PYTHON) -m venv --clear .venv-lifelines
	.venv-lifelines/bin/pip install --quiet --requirement $<
	touch $@
