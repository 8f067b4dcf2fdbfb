PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: install demo test lint test-slow coverage bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m examples.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One thread in each worker, since the workers already fill the cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -q -m slow

SWEEP := $(BIN)/python -m sweep --jobs $(JOBS) --timeout 900 --quiet
OTHER_TYPES := bool,uint8,int8,int32,int64,float16,bfloat16,float64,complex64

# Only the last line can fail: it reads all the results, so the page is written even if one of them is wrong.
coverage: install
	rm -f build/sweep.jsonl
	-$(SWEEP) --backends all
	-$(SWEEP) --backends xla,iree --modes gradient,dynamic
	-$(SWEEP) --dtypes $(OTHER_TYPES) --samples 2
	-$(SWEEP) --dtypes $(OTHER_TYPES) --backends xla,iree,tosa --every 20
	$(SWEEP) --resume --write-docs

bench: install
	$(BIN)/python -m benchmarks
