PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lerobot lint bench crash reference

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

demo: .venv/installed-dev
	$(BIN)/python -m tools.examples.demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

# LeRobot needs other versions of torch and PyAV, and takes about 8 GB.
LEROBOT_ENV ?= .venv-lerobot

$(LEROBOT_ENV)/installed:
	$(PYTHON) -m venv $(LEROBOT_ENV)
	$(LEROBOT_ENV)/bin/python -m pip install --quiet lerobot==0.4.4 torch==2.9.1 torchvision==0.24.1
	touch $@

test-lerobot: .venv/installed-dev $(LEROBOT_ENV)/installed
	LEROBOT_PYTHON=$(LEROBOT_ENV)/bin/python $(BIN)/python -m pytest -q tests/datasets/test_lerobot.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-bench
	$(BIN)/python -m tools.bench

crash: .venv/installed-dev
	$(BIN)/python -m tools.crash

reference:
	$(PYTHON) -m tools.reference
