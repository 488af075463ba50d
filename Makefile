PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OPENVIKING_SERVER ?= .venv-openviking/bin/openviking-server
LITELLM_PROXY ?= .venv-litellm/bin/litellm

# A strict editable install links each file, so it is made again when one is added or removed.
SOURCES := $(shell find api actors core -type f ! -name '*.pyc' | sort | cksum | cut -d' ' -f1)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --config-settings editable_mode=strict --editable

# A path is taken as it is written, even with a $ in it.
override FILE := $(value FILE)
export FILE

.PHONY: run serve test lint agents bench typescript wheel clean

run: $(VENV)/base-$(SOURCES)
	@$(BIN)/python examples/replay.py $(if $(FILE),"$$FILE")

serve: $(VENV)/server-$(SOURCES)
	$(BIN)/turnkeep serve $(ARGS)

test: $(VENV)/dev-$(SOURCES)
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal $(ARGS)

lint: $(VENV)/dev-$(SOURCES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

agents: $(VENV)/dev-$(SOURCES)
	$(BIN)/python tests/agents/run.py build/agents $(ARGS)

bench: $(VENV)/dev-$(SOURCES) $(OPENVIKING_SERVER) $(LITELLM_PROXY)
	OPENVIKING_SERVER=$(OPENVIKING_SERVER) LITELLM_PROXY=$(LITELLM_PROXY) $(BIN)/python tests/benchmarks/table.py $(ARGS)

typescript: $(VENV)/server-$(SOURCES)
	mkdir -p examples/typescript/build
	$(BIN)/python -c "import json, turnkeep.server.openapi as api; print(json.dumps(api.document()))" \
		> examples/typescript/build/openapi.json
	cd examples/typescript && npm install --no-audit --no-fund --no-package-lock --ignore-scripts \
		&& REDOCLY_TELEMETRY=off npm run build
	cd tests/api/gateway/vercel && npm install --no-audit --no-fund --no-package-lock --ignore-scripts

wheel: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf $(VENV) .venv-* build dist *.egg-info

.venv-openviking/bin/openviking-server:
	$(PYTHON) -m venv .venv-openviking
	.venv-openviking/bin/python -m pip install --quiet --disable-pip-version-check openviking==0.5.2

.venv-litellm/bin/litellm:
	$(PYTHON) -m venv .venv-litellm
	.venv-litellm/bin/python -m pip install --quiet --disable-pip-version-check 'litellm[proxy]==1.108.36'

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/base-$(SOURCES): pyproject.toml | $(BIN)/python
	@echo "Installing turnkeep into $(VENV) ..."
	@$(INSTALL) .
	@touch $@

$(VENV)/server-$(SOURCES) $(VENV)/dev-$(SOURCES): $(VENV)/%-$(SOURCES): pyproject.toml | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/server-$(SOURCES) $(VENV)/base-$(SOURCES)
