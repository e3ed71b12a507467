PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile

# Python compiles only the modules that it imports, once, and keeps them out of the source tree.
export PYTHONPYCACHEPREFIX := $(CURDIR)/.venv/pycache
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format extras

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

# One thread for each worker, since the workers already fill the cores.
test: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The tests of an extra are skipped until it is installed.
extras: .venv/has-executorch .venv/has-onnx .venv/has-transformers .venv/has-vgf

.venv/with-torch:
	$(PYTHON) -m venv .venv
	$(INSTALL) $(TORCH)
	touch $@

.venv/has-%: pyproject.toml .venv/with-torch
	$(INSTALL) --editable ".[$*]"
	touch $@
