PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint pins.txt

.PHONY: train test test-fast lint format bench chaos pins

train: $(VENV)/.core
	$(BIN)/runner train $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

test-fast: $(VENV)/.dev
	$(MAKE) test ARGS='-m "not slow" $(ARGS)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.bench
	$(BIN)/python scripts/bench.py $(ARGS)

chaos: $(VENV)/.core
	$(BIN)/python scripts/chaos.py $(ARGS)

# Records what is installed as the tested versions.
pins: $(VENV)/.dev $(VENV)/.bench
	{ echo "# The tested versions, written by 'make pins'."; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > pins.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml pins.txt | $(BIN)/python
	$(INSTALL) "$$(grep '^torch==' pins.txt)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) --editable '.[$*]'
	touch $@
