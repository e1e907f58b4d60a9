PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench crash

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

demo: .venv/installed-dev
	$(BIN)/python -m tools.examples.demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-bench
	$(BIN)/python -m tools.bench

crash: .venv/installed-dev
	$(BIN)/python -m tools.crash
