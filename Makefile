PYTHON ?= python3
VENV ?= .venv
# ONNX Runtime, LiteRT and TensorFlow have no builds for Python 3.15.
PEERS_PYTHON ?= python3.14
PEERS_VENV ?= .venv-peers
WORKERS ?= 2
BIN := $(VENV)/bin
# Wheels need no compiler. Python byte-compiles on import, which skips the thousands of modules that are never imported.
PIP_INSTALL := install --quiet --disable-pip-version-check --only-binary :all: --no-compile

.PHONY: demo test lint peers

demo: $(VENV)/base-installed
	$(BIN)/tvmconv bench
	$(BIN)/python examples/write_mobilenet.py build/mobilenet.onnx
	$(BIN)/tvmconv run build/mobilenet.onnx --profile

# For example: make test ARGS="-m 'not slow' -k pool"
test: $(VENV)/dev-installed
	$(BIN)/pytest --numprocesses $(WORKERS) $(ARGS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The two environments of benchmarks/scoreboard.py: tvmconv's, and that of the libraries that it is compared with.
peers: $(VENV)/base-installed $(PEERS_VENV)/peers-installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(PEERS_VENV)/bin/pip:
	$(PEERS_PYTHON) -m venv $(PEERS_VENV)

$(VENV)/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(PIP_INSTALL) --editable ".[onnx]"
	touch $@

$(VENV)/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(PIP_INSTALL) --editable ".[dev]"
	touch $@

$(PEERS_VENV)/peers-installed: benchmarks/requirements.txt | $(PEERS_VENV)/bin/pip
	$(PEERS_VENV)/bin/pip $(PIP_INSTALL) --requirement $<
	touch $@
