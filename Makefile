PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Or every process would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test lint docs gpu gpu-wheels bench clean

demo: $(INSTALLED)
	$(BIN)/gpuwb demo

lab: $(INSTALLED)
	$(BIN)/gpuwb lab

# Four workers keep two cores busy, since many tests wait for a cluster. More would strain the tests' deadlines.
test: $(INSTALLED)-dev
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py
	$(BIN)/python deploy/generate_chart.py

clean:
	rm -rf .venv .*_cache .hypothesis .wheels

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuwb needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Most of what the tests install is never imported.
$(INSTALLED)-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $(INSTALLED) $@

# CUPY is cuda13 (driver 580 or later), cuda12, rocm, or installed where the GPU machine has CuPy already.
WHEELS := $(if $(CUPY),--cupy $(CUPY)) $(if $(PYTHON_VERSION),--python-version $(PYTHON_VERSION)) $(if $(ARCH),--machine $(ARCH))

# The GPU tests and the GPU benchmark. With .wheels from gpu-wheels, it needs no network.
gpu:
	$(PYTHON) benchmarks/offline.py run $(WHEELS) $(OPTIONS)

gpu-wheels:
	$(PYTHON) benchmarks/offline.py gather $(WHEELS)

# About 90 minutes on two cores, which should be idle. Some of them: make bench ONLY="health reports"
bench: $(INSTALLED)-dev
	$(BIN)/python -m benchmarks $(ONLY)
