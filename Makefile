# `make demo` and `make test` set up all that they need in .venv.

PYTHON ?= python3
export CUDAKERN_VARIANTS ?= starter

BIN := .venv/bin
NATIVE = $(shell find cudakern/csrc -type f)

.PHONY: demo test test-models lint format build results
.NOTPARALLEL:

demo: build
	$(BIN)/python -m cudakern demo

test: lint build
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_FLAGS)

# The real layers of Boltz, Protenix and OpenFold3.
test-models: build .venv/models
	PYTHONPATH=.venv/models $(BIN)/python -m pytest -m models tests/nn $(PYTEST_FLAGS)

lint: .venv/ready
	$(BIN)/python -m codegen --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format: no changes"

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

build: .venv/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

# Needs a GPU.
results: CUDAKERN_VARIANTS = all
results: build
	PYTHON=$(BIN)/python tools/results.sh $(CARD)

.venv/ready: requirements/build.txt requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	CUDAKERN_ARCHS=none $(BIN)/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@

.venv/models: requirements/models.txt .venv/ready
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ -r $<
