PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint install

# Options for `kvblend serve` go in ARGS, as in: make run ARGS="--port 8080"
run: install
	$(BIN)/python -m service.demo $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
