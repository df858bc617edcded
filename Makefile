# Each target installs what it needs into .venv, at the versions in constraints.txt.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.with-torch
	$(BIN)/feeder demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.with-bench
	$(BIN)/python -m benchmarks.throughput

.PRECIOUS: .venv/.with-%
.venv/.with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
