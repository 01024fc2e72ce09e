PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test examples notebooks site lint

demo: $(VENV)/installed
	$(BIN)/bayes-pips contraction moca

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

examples: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 tests/examples.py

notebooks: $(VENV)/installed
	STORE_OUTPUTS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 tests/examples.py -k notebook

site: $(VENV)/installed
	$(BIN)/sphinx-build -q --fail-on-warning docs build/site

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
