PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --max-worker-restart 0

.PHONY: run serving test test-all test-gpu lint install

# Options for `kvblend serve` go in ARGS, as in: make run ARGS="--port 8080"
run: .venv/serving
	$(BIN)/python -m service.demo $(ARGS)

test: install
	$(PYTEST) -m "not slow" $(ARGS)

# Also the cluster, the browser, crashes, Triton, the wheel and the rarer cases. .ci/run installs the programs that they need.
test-all: test
	$(PYTEST) -m slow $(ARGS)

# The exactness and kernel tests on a GPU. It fails if there is none.
test-gpu: install
	$(BIN)/python -c "import torch; torch.zeros(1).cuda()"
	$(BIN)/pytest tests/blender -k "cuda or triton" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

serving: .venv/serving

# Serving needs neither Ray, OCR nor the development tools.
.venv/serving: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[cluster,ocr,dev]"
	touch $@ .venv/serving
