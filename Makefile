PYTHON ?= python3
BIN := .venv/bin
# Installing builds the compiled core, so it is done again when that changes.
BUILD := pyproject.toml setup.py $(wildcard diskreplay/_native/*.py diskreplay/_native/*.pxd)

.PHONY: demo test test-oldest test-lerobot test-gpu lint bench crash reference wheel

.venv/installed-%: $(BUILD)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

demo: .venv/installed-demo
	$(BIN)/python -m tools.examples.demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

# The lower bounds in pyproject.toml, in about 7 GB. TorchRL is left out, since it needs a newer
# torch, and Ray, since its tests need the release that `dev` pins.
OLDEST_ENV ?= .venv-oldest
UV := $(OLDEST_ENV)/bin/uv
OLDEST_EXTRAS := gym hdf5 lerobot pettingzoo report rlds s3 sb3 viewer zarr

$(OLDEST_ENV)/installed: $(BUILD)
	$(PYTHON) -m venv $(OLDEST_ENV)
	$(OLDEST_ENV)/bin/python -m pip install --quiet uv
	$(UV) pip compile --python $(OLDEST_ENV) pyproject.toml $(OLDEST_EXTRAS:%=--extra %) \
		--resolution lowest-direct --annotation-style line | grep 'diskreplay (' > $(OLDEST_ENV)/bounds.txt
	$(UV) pip install --quiet --python $(OLDEST_ENV) -r $(OLDEST_ENV)/bounds.txt -e ".[test]"
	touch $@

test-oldest: $(OLDEST_ENV)/installed
	$(OLDEST_ENV)/bin/python -m pytest -q \
		--ignore tests/ray --ignore-glob "tests/test_torchrl*"

# LeRobot beside the `lerobot` extra. It needs Python 3.12, and with torch's CUDA build takes 7 GB.
# LEROBOT_ENV may name an environment that already has torch and torchvision.
LEROBOT_ENV ?= .venv-lerobot
LEROBOT_PYTHON ?= python3.12

$(LEROBOT_ENV)/bin/python:
	$(LEROBOT_PYTHON) -m venv $(LEROBOT_ENV)

$(LEROBOT_ENV)/installed: $(BUILD) Makefile | $(LEROBOT_ENV)/bin/python
	$(LEROBOT_ENV)/bin/python -m pip install --quiet -e ".[lance]" "lerobot[lancedb-convert]==0.7.1" pytest
	touch $@

test-lerobot: $(LEROBOT_ENV)/installed
	HF_HUB_OFFLINE=1 HF_HOME=$(abspath $(LEROBOT_ENV))/huggingface $(LEROBOT_ENV)/bin/python -m pytest -q \
		tests/datasets/test_lerobot*.py tests/fields/test_cameras.py

# It installs nothing, so it needs no network. It uses .venv if there is one, or else PYTHON.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tools.gpu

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

# For machines without a C compiler, with this architecture and this version of Python.
# setuptools would pack whatever an earlier build left in build/, deleted modules too.
wheel:
	rm -rf build
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
