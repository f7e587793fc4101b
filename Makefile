PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv-floors
# A GPU node may have no .venv, and no network to make one from.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: demo test test-all quick lint docs install floors gpu-wheels gpu-check

demo: install
	$(BIN)/fl-lightning fit

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not gpu and not thorough'
	$(BIN)/pytest -n 2 --dist worksteal -m 'gpu and not thorough' --pretend-gpus=2

test-all: test
	$(BIN)/pytest -n 2 --dist worksteal -m 'thorough and not gpu'
	$(BIN)/pytest -n 2 --dist worksteal -m 'gpu and thorough' --pretend-gpus=2

quick: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not gpu and not slow and not thorough'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

# Between them, these tests use every dependency, and start and end workers in every way.
floors:
	test -x $(FLOORS)/bin/pip || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python tests/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install $(PIP_FLAGS) --only-binary :all: \
	  --requirement $(FLOORS)/floors.txt --editable .
	$(FLOORS)/bin/pytest -n 2 --dist worksteal $(addprefix tests/, \
	  cli data inference models tracking test_metrics.py callbacks/test_fedfed.py \
	  project/test_compatibility.py report/test_report.py runtime/test_processes.py \
	  study/test_dashboard.py)

gpu-wheels:
	rm -f wheels/*.whl
	$(GPU_PYTHON) -m pip download --no-deps --only-binary :all: --dest wheels \
	  --requirement benchmarks/gpu/wheels.txt

gpu-check:
	$(GPU_PYTHON) benchmarks/gpu/check.py $(CHECK_FLAGS)
