# Each target installs what it needs. uv is taken from PATH, or put into .venv.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.venv/bin/uv)
PYTEST_FLAGS ?=
BYTECODE = --compile-bytecode
# Tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# The tests of a file share their jobs, and many wait more than they compute.
WORKERS = 3
PYTEST = -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# What every supported set of versions must pass.
CORE := not backend and not frameworks and not workloads and not install and not gpu
PYTHON_oldest := 3.10
PYTHON_newest := 3.13
PYTHON_peers := 3.11
PYTHON_workloads := 3.11

.PHONY: demo test backends test-backends test-frameworks test-workloads test-install test-versions test-oldest test-newest test-gpu lint benchmarks lock

demo: .venv/.package
	.venv/bin/otel-torch demo

test: .venv/.dev
	.venv/bin/python $(PYTEST) -m "$(CORE)"

backends: .venv/.dev
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python tests/backends/install

test-backends: backends
	.venv/bin/python $(PYTEST) -m backend

test-frameworks: .venv/.dev
	.venv/bin/python $(PYTEST) -m frameworks

# In an environment of their own, since Transformers imports DeepSpeed wherever that is installed. It is
# quicker to compile only the files that the tests import.
test-workloads: BYTECODE =
test-workloads: WORKERS = 2
test-workloads: .venv-workloads/.installed
	.venv-workloads/bin/python $(PYTEST) -m workloads tests/workloads

test-install: .venv/.dev
	.venv/bin/python $(PYTEST) -m install

test-gpu: .venv/.dev
	.venv/bin/python -m pytest $(PYTEST_FLAGS) -m gpu

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/python $(PYTEST) -m "$(CORE)"

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# With BENCHMARK_FLAGS=--quick this only shows that they run.
benchmarks: backends $(if $(BENCHMARK_FLAGS),,.venv-peers/.installed)
	.venv/bin/python -m benchmarks $(BENCHMARK_FLAGS)

COMPILE = $(UV) pip compile --quiet --no-header --no-annotate pyproject.toml

lock: .venv/bin/python
	$(COMPILE) requirements/dev.in --all-extras --group lint --group hosts --universal --python-version 3.10 -o requirements/dev.txt
	$(COMPILE) requirements/oldest.in --extra test --python-version $(PYTHON_oldest) -o requirements/oldest.txt
	$(COMPILE) requirements/newest.in --extra test --python-version $(PYTHON_newest) -o requirements/newest.txt
	$(COMPILE) requirements/peers.in --python-version $(PYTHON_peers) -o requirements/peers.txt
	$(COMPILE) requirements/workloads.in --extra test --constraints requirements/dev.txt --python-version $(PYTHON_workloads) -o requirements/workloads.txt

.venv/bin/python:
	$(PYTHON) -m venv .venv
	command -v uv || .venv/bin/python -m pip install --quiet uv

.venv/.package: pyproject.toml requirements/dev.txt | .venv/bin/python
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraints requirements/dev.txt -e .
	touch $@

.venv/.dev: pyproject.toml requirements/dev.txt | .venv/bin/python
	$(UV) pip install --quiet --compile-bytecode --python .venv -r requirements/dev.txt -e .
	touch $@

.venv-%/.installed: pyproject.toml requirements/%.txt | .venv/bin/python
	$(UV) venv --quiet --allow-existing --python $(PYTHON_$*) .venv-$*
	$(UV) pip install --quiet $(BYTECODE) --python .venv-$* -r requirements/$*.txt -e .
	touch $@

.PRECIOUS: .venv-%/.installed
