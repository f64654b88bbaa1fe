# Each target creates $(VENV) if it is missing and installs what it needs there. A torch that is already in
# $(VENV), a CPU-only build included, is kept.
PYTHON ?= python3
VENV ?= .venv
PIP_ARGS ?=
PYTEST_ARGS ?= -n 2
BENCH_ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check $(PIP_ARGS)

.PHONY: test demo lint bench clean

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -m "not slow" $(PYTEST_ARGS)

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/transformer_block.py

lint: $(VENV)/.installed-lint
	$(BIN)/python -m ruff check .
	$(BIN)/python -m mypy fusegen

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

clean:
	rm -rf build dist fusegen.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-test: EXTRAS := [test,models]
$(VENV)/.installed-lint: EXTRAS := [lint]
$(VENV)/.installed-bench: EXTRAS := [bench]

$(VENV)/.installed-%: setup.cfg pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".$(EXTRAS)"
	touch $@
