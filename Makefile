PYTHON ?= python3
BIN := .venv/bin
# Reordering would start the viewer's one long test last, and leave the other core idle.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-oldest benchmark gpu

demo: .venv/installed
	$(BIN)/densefield demo

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest $(IN_PARALLEL)

# Tests with every dependency at its lower bound, in an environment of its own.
test-oldest:
	$(PYTHON) tests/oldest.py .venv-oldest
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(IN_PARALLEL)

benchmark: .venv/installed-benchmark
	$(BIN)/python benchmarks/whole_crf.py workloads

# Uses the torch that the machine already has, and installs nothing.
gpu:
	$(PYTHON) tests/gpu/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
