PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The directory of a sweep's runs: the last output_root in ARGS, if there is one.
RUNS := $(lastword outputs $(patsubst output_root=%,%,$(filter output_root=%,$(ARGS))))

.PHONY: install demo test lint table1 table2 controls results gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python train.py experiment=demo output_root=outputs/demo
	@$(BIN)/convformer report outputs/demo

test: install
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

table1 table2 controls: install
	$(BIN)/python train.py -m experiment=$@ $(ARGS)
	@$(BIN)/convformer report $(RUNS)

results: install
	$(BIN)/python scripts/results.py
	@$(BIN)/convformer report results --tables-only --show-names --out outputs/published

gpu: install
	PYTHON=$(BIN)/python scripts/gpu.sh
