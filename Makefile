# `make demo` and `make test` set up all that they need in .venv.

PYTHON ?= python3
PYTHONS ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
DEFAULT_VARIANTS := starter
export CUDAKERN_VARIANTS ?= $(DEFAULT_VARIANTS)

BIN := .venv/bin
NATIVE = $(shell find cudakern/csrc -type f) $(wildcard tests/c/*.[ch] tests/c/*.cpp examples/c/*.cpp)

.PHONY: demo test test-c test-models test-boltz lint format generate build wheel results docs
.NOTPARALLEL:

demo: build
	$(BIN)/python -m cudakern demo

test: lint build $(if $(filter none,$(CUDAKERN_ARCHS)),,test-c)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_FLAGS)

# The C library, from the objects that `build` compiled. Each setting is passed, or CMake would keep
# that of an earlier run.
test-c: .venv/ready
	$(BIN)/cmake -S . -B build/c --log-level=WARNING -DPython3_EXECUTABLE=$(abspath $(BIN)/python) \
		$(foreach name,CUDAKERN_ARCHS CUDAKERN_OPS CUDAKERN_VARIANTS CUDA_HOME,"-D$(name)=$($(name))")
	MAKEFLAGS=--no-print-directory $(BIN)/cmake --build build/c
	$(BIN)/ctest --test-dir build/c --output-on-failure

# The real layers of Boltz, Protenix and OpenFold3.
test-models: build .venv/models
	PYTHONPATH=.venv/models $(BIN)/python -m pytest -m models $(PYTEST_FLAGS)

# `boltz predict` and Lightning under `run`, on the CPU.
test-boltz: .venv/boltz/ready
	.venv/boltz/bin/python -m pytest tests/cli/test_boltz.py tests/cli/test_run.py \
		-k "test_boltz or lightning" $(PYTEST_FLAGS)

lint: .venv/ready
	$(BIN)/python -m codegen --check
	$(BIN)/python tools/publish.py --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format: no changes"

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

generate: .venv/ready
	$(BIN)/python -m codegen

build: .venv/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

# For other machines: a wheel in dist/ for each version in PYTHONS. Needs micromamba.
wheel: DEFAULT_VARIANTS := all
wheel:
	tools/wheel.sh $(PYTHONS)

# Needs a GPU.
results: CUDAKERN_VARIANTS = all
results: build
	PYTHON=$(BIN)/python tools/results.sh $(CARD)

docs: .venv/ready
	$(BIN)/python tools/publish.py

.venv/ready: requirements/build.txt requirements/c.txt requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	CUDAKERN_ARCHS=none $(BIN)/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@

.venv/models: requirements/models.txt .venv/ready
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ -r $<

.venv/boltz/ready: requirements/boltz.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@
