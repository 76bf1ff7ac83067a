PYTHON ?= python3
WORKERS ?= 2
TOKENIZER ?= HuggingFaceTB/SmolLM2-135M
INFLATE ?= ../shared/inflate.py
PROBLEMS ?= 30
FIGURES := demo/figures/attribution demo/figures/frontier remedies/figures/methods_frontier \
	remedies/figures/reliability thickets/figures/votes \
	thickets/figures/votes_over_training real-pair/figures/map_coverage real-pair/figures/map_pass_at_1 \
	real-pair/figures/length_limit
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# Modules are compiled at their first import. Unless that is kept, every new process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE
# glibc would hand each freed tensor back to the system, and tiny models would spend their time on page faults.
KEEP_FREED_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456

.PHONY: demo test bench compiled gpu gpu-test lint unit figures

demo: .venv/.installed
	@$(KEEP_FREED_MEMORY) $(BIN)/entrance-lens demo $(DEMO)

test: .venv/.installed-dev
	@$(MAKE) --no-print-directory --jobs 2 lint unit

bench: .venv/.installed-dev
	$(KEEP_FREED_MEMORY) $(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/study_cost.py
	$(BIN)/python benchmarks/map_precision.py

compiled: .venv/.installed-dev
	JAXTYPING_DISABLE=1 $(BIN)/pytest -q -m compiled

# With random weights of Qwen2.5's shapes. TOKENIZER may be a folder, for a machine that is offline.
gpu: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu_table.py --tokenizer $(TOKENIZER)
	$(BIN)/python benchmarks/random_pair.py 1.5b build/1.5b --tokenizer $(TOKENIZER)
	$(BIN)/python benchmarks/engine.py sampling scoring patch_sweep --device cuda --dtype bfloat16 \
	  --pair build/1.5b/base build/1.5b/rl --out build/bench-1.5b.json
	$(if $(wildcard $(INFLATE)),$(BIN)/python benchmarks/inflated_study.py $(INFLATE) --problems $(PROBLEMS),@echo "No whole study is timed, since $(INFLATE) is absent.")

gpu-test: .venv/.installed-dev
	$(BIN)/pytest -q -m gpu

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(KEEP_FREED_MEMORY) $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The studies take three hours or more on two cores. Once they are in runs/, only their reports are made again.
figures: demo .venv/.installed-dev
	$(BIN)/entrance-lens run studies/remedies.toml --workers $(WORKERS)
	$(BIN)/entrance-lens run studies/thickets.toml --workers $(WORKERS)
	$(BIN)/entrance-lens run studies/real-pair.toml --workers $(WORKERS)
	cp $(FIGURES:%=runs/%.png) figures/

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[training,ray,interop,dev]'
	@touch $@ .venv/.installed
