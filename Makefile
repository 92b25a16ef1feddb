PYTHON ?= python3
CONDA ?= micromamba
VENV := .venv
NEWEST := $(VENV)-newest
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# These folders have targets of their own.
LEAVE_OUT := $(addprefix --ignore tests/,releases integrations install deploy)
# Handed to the shell as a variable, so that a path's own characters are never read as shell syntax.
export DATA

.PHONY: demo test test-slow fuzz test-releases test-integrations test-newest test-install test-deploy lint bench proto

demo: $(VENV)/demo.ok  ## Train on generated data, or on DATA=path
	$(BIN)/cellfeed demo $${DATA:+"$$DATA"}

test: $(VENV)/dev.ok  ## The client, the server and every format
	$(BIN)/pytest -n 2 --dist loadgroup $(LEAVE_OUT) -m "not slow"

test-slow: $(VENV)/dev.ok  ## Soak and fuzz tests, and the docs' code
	$(BIN)/pytest -n 2 --dist loadgroup $(LEAVE_OUT) -m slow

fuzz: $(VENV)/dev.ok  ## The fuzz test of the parsers, a hundred times as long
	CELLFEED_FUZZ=100 $(BIN)/pytest -n 2 --dist load tests/server/test_fuzz.py

test-releases: $(VENV)/dev.ok  ## Each release, from git history, against today's code
	$(BIN)/pytest tests/releases

test-integrations: $(VENV)/models.ok  ## Lightning, scvi-tools, torchdata, the recipes and the examples
	$(BIN)/pytest -n 2 --dist loadgroup tests/integrations

test-newest: $(NEWEST)/ready.ok  ## Sources and the client, on the newest Python, anndata, pandas and zarr
	$(NEWEST)/bin/pytest -n 2 --dist loadgroup tests/server/sources tests/client tests/proto

test-install: $(VENV)/dev.ok  ## Wheels, extras and the oldest dependencies, each in a new environment
	$(BIN)/pytest tests/install

test-deploy: $(VENV)/dev.ok  ## Ray, network namespaces and the files in deploy/
	PATH="$(CURDIR)/$(VENV)/tools/bin:$$PATH" $(BIN)/pytest tests/deploy

lint: $(VENV)/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.ok  ## SUITES="peers variants" runs only those
	$(BIN)/python -m benchmarks $(SUITES)

# An old generator's code runs on new protobuf releases, but not the other way round.
proto:
	$(PYTHON) -m venv $(VENV)-proto
	$(VENV)-proto/bin/pip install --quiet grpcio-tools==1.66.2 mypy-protobuf==3.6.0
	PATH="$(CURDIR)/$(VENV)-proto/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=proto --mypy_out=quiet:proto proto/cellfeed_proto/v1/feed.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.ok: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[torch,server]'
	touch $@

$(VENV)/dev.ok: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/demo.ok

$(VENV)/models.ok: tests/integrations/models.txt $(VENV)/dev.ok
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/models --requirement $<
	touch $@

# h5py has no wheel for a later Python. conda-forge has torch for the CPU, where PyPI's brings gigabytes of CUDA.
$(NEWEST)/bin/python:
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/$(NEWEST)" --channel conda-forge python=3.14 pip pytorch-cpu

# Nothing is pinned, and the floors stop pip from settling for older releases. tiledbsoma and cellarr need pandas 2.
$(NEWEST)/ready.ok: pyproject.toml Makefile | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --only-binary :all: --editable '.[torch,server,tiledb,aws,gcp,plot]' \
		'anndata>=0.14' 'pandas>=3' 'zarr>=3.4' hypothesis 'moto[server]' psutil pytest-timeout pytest-xdist scanpy
	touch $@
