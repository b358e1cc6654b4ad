PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint pins.txt
INSTALL := $(PIP) --quiet
IS_SUPPORTED := import sys; assert sys.version_info >= (3, 11)

.PHONY: train test test-fast lint format bench chaos chaos-buckets check-gpu versions pins

train: $(VENV)/.core
	$(BIN)/runner train $(ARGS)

# Compiled first: under PYTHONDONTWRITEBYTECODE, each process that a test starts would do it again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q runner
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal \
	  $(ARGS)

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
	$(BIN)/python -m compileall -q runner
	$(BIN)/python scripts/bench.py $(ARGS)

chaos: $(VENV)/.core
	$(BIN)/python scripts/chaos.py $(ARGS)

# Kills runs in a bucket, behind a faulty proxy. It needs SeaweedFS's `weed` on the PATH.
chaos-buckets: $(VENV)/.dev
	$(BIN)/python scripts/chaos_buckets.py $(ARGS)

# A GPU's machine may have no network, so this installs nothing.
check-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) scripts/check_gpu.py $(ARGS)

# Runs the tests with the oldest libraries allowed, or under another Python.
versions: $(VENV)/.core
	$(BIN)/python scripts/check_versions.py $(ARGS)

# Records what is installed as the tested versions.
pins: $(VENV)/.dev $(VENV)/.bench
	{ echo "# The tested versions, written by 'make pins'."; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > pins.txt

# An environment that an older Python made, or that was left half made, is made again.
$(VENV)/.core: pyproject.toml pins.txt
	@$(BIN)/python -c '$(IS_SUPPORTED); import pip' 2>/dev/null || { \
	  $(PYTHON) -c '$(IS_SUPPORTED)' 2>/dev/null || { \
	    echo "runner needs Python 3.11 or later, but $(PYTHON) is: $$($(PYTHON) --version 2>&1)"; \
	    echo "Name another one, as in: make train PYTHON=python3.12"; exit 1; }; \
	  $(PYTHON) -m venv $$([ ! -f $(VENV)/pyvenv.cfg ] || echo --clear) $(VENV); }
	@echo "Installing torch. With CUDA's libraries, as on Linux, that is a download of about 3 GB."
	$(PIP) "$$(grep '^torch==' pins.txt)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) --editable '.[$*]'
	touch $@
