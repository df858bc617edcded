# Each target installs what it needs into .venv, at the versions in constraints.txt.
# `trainers` has a venv of its own: see docs/trainers/checks.md.
# `test-arm`, `test-windows` and `test-oldest` install into PLATFORMS_DIR: see docs/reference/platforms.md.

PYTHON ?= python3
BIN := .venv/bin
CHECKOUTS ?= checkouts
TRAINERS_VENV ?= .venv-trainers
TRAINERS_PIP := $(TRAINERS_VENV)/bin/pip install --quiet --no-compile --constraint constraints.txt
TRAINERS_LISTS := $(notdir $(wildcard trainers/requirements/*.txt))
PLATFORMS_DIR ?= .venv-platforms
NATIVE_VENV := $(PLATFORMS_DIR)/native

.PHONY: demo test lint docs bench trainers test-arm test-windows test-oldest

demo: .venv/.with-torch
	$(BIN)/feeder demo

# The tests start Python hundreds of times, and it may be set not to save bytecode.
test: lint
	$(BIN)/python -m compileall -q feeder
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.with-dev
	$(BIN)/python docs/generate_settings.py

bench: .venv/.with-bench
	$(BIN)/python -m benchmarks.throughput

# Python must save bytecode as it imports, since pip has not, and a check starts it many times.
trainers: $(TRAINERS_LISTS:%=$(TRAINERS_VENV)/.with-%)
	PYTHONDONTWRITEBYTECODE= $(TRAINERS_VENV)/bin/python -m trainers "$(CHECKOUTS)" $(OPTIONS)

test-arm test-windows test-oldest: test-%: $(NATIVE_VENV)/.with-feeder
	$(NATIVE_VENV)/bin/python -m platforms $* $(PLATFORMS_DIR)

.PRECIOUS: .venv/.with-%
.venv/.with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(TRAINERS_VENV)/.with-%.txt: trainers/requirements/%.txt $(TRAINERS_VENV)/.with-feeder
	$(TRAINERS_PIP) $(if $(filter %.no-deps,$*),--no-deps) --requirement $<
	touch $@

$(TRAINERS_VENV)/.with-feeder: pyproject.toml constraints.txt | $(TRAINERS_VENV)/bin/pip
	$(TRAINERS_PIP) torch==2.13.0 --editable .
	touch $@

$(TRAINERS_VENV)/bin/pip:
	$(PYTHON) -m venv $(TRAINERS_VENV)

$(NATIVE_VENV)/.with-feeder: pyproject.toml constraints.txt | $(NATIVE_VENV)/bin/pip
	$(NATIVE_VENV)/bin/pip install --quiet --constraint constraints.txt uv --editable '.[codecs,parquet]'
	touch $@

$(NATIVE_VENV)/bin/pip:
	$(PYTHON) -m venv $(NATIVE_VENV)
