# Each target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= test
FOLDERS ?= tests
ARGS ?= Pendulum-v1

BIN = $(VENV)/bin
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2

.PHONY: train test quick slow lint docs reference install newest oldest cuda-dry-run gpu-check

train: $(VENV)/.has-mujoco
	$(BIN)/modularl-td3 train $(ARGS)

test: $(VENV)/.has-dev
	$(PYTEST)

quick: $(VENV)/.has-dev
	$(PYTEST) $(FOLDERS) -m "not (slow or compiles or warp or processes)"

slow: $(VENV)/.has-dev $(VENV)/.has-robotics
	$(PYTEST) -m slow -rP --show-capture=stdout

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

reference: $(VENV)/.has-docs
	$(BIN)/python -m docgen

install: $(VENV)/.has-dev

newest: $(VENV)/.has-newest

oldest:
	$(MAKE) $(TESTS) VENV=.venv-oldest PINS="--constraint tests/oldest.txt"

cuda-dry-run: $(VENV)/.has-dev
	$(PYTEST) tests/cuda -m "not cuda"

gpu-check: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.gpu_check

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable ".[$*]"
	touch $@
