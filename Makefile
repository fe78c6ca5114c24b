PYTHON ?= python3
VENV ?= .venv
# More workers than cores, as many tests wait for signals and time-outs. Each gets one thread, as idle ones spin.
WORKERS ?= 4

# Without an NVIDIA GPU, name one release: pip then prefers its CPU build, wherever it has been told to look for one,
# to gigabytes of CUDA libraries. A range would always go to the newest release.
TORCH ?= $(shell nvidia-smi -L >/dev/null 2>&1 || echo torch==2.13.0)

.PHONY: demo test test-slow test-vllm lint

demo: $(VENV)/.has-local
	$(VENV)/bin/tokenmill run jobs/quickstart.yaml

test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(WORKERS) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-dev
	$(VENV)/bin/pytest -q -m slow --timeout 0 $(ARGS)

test-vllm:
	PYTHON=$(PYTHON) tests/run-vllm.sh $(ARGS)

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

$(VENV)/.has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed: set PYTHON=")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check $(TORCH) --editable '.[$*]'
	@touch $@
