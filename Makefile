PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test lint docs demo gpu-check

install: .venv/installed

.venv/installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[train,serve,dev]"
	touch $@

test: install
	$(BIN)/pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --quiet

demo: install
	$(BIN)/hf-bis demo --output demo-output

gpu-check: install
	$(BIN)/python -m benchmarks.gpu
