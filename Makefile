PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
OLDEST_PYTHON ?= 3.10

.PHONY: run test test-quick test-oldest lint bench bench-rehearsal zoo

# Overrides go in ARGS, as in: make run ARGS="amp.level=O1"
run: .venv/.runtime
	$(BIN)/python tools/train.py $(ARGS)

# Two processes with a thread each finish sooner than one with two: most tests are too small to thread.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

test-quick: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

# The tests on the oldest Python that we allow, with each requirement and extra at its lower bound.
test-oldest: $(OLDEST)/.dev
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Shows that the benchmarks still run, at sizes too small to time.
bench-rehearsal: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/benchmark_rehearsals.py $(ARGS)

zoo: .venv/.runtime
	$(BIN)/python -m benchmarks.zoo $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.bench: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@ .venv/.runtime

.venv/.dev: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.runtime .venv/.bench

# It starts empty, because uv keeps any installed version that the bounds allow.
$(OLDEST)/.dev: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable ".[dev]"
	touch $@
