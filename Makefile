PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test bench lint unit figures

demo: .venv/.installed
	@$(BIN)/entrance-lens demo

test: .venv/.installed-dev
	@$(MAKE) --no-print-directory --jobs 2 lint unit

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/engine.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

figures: demo
	cp runs/demo/figures/attribution.png runs/demo/figures/frontier.png figures/

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[training,ray,interop,dev]'
	@touch $@ .venv/.installed
