# Every target sets up what it needs, inside this folder. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
UV := $(BIN)/uv --quiet
PYTEST := -m pytest --quiet --numprocesses 4
# The TypeScript plugin is built and tested where Node is present.
JS := $(if $(shell command -v npm),js/dist/index.js)
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
# The tests start hundreds of processes, which should not each compile the package.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-backends test-lowest test-oldest test-plugin lint bench faults jaeger stack dashboards proto js-contract pins

demo: .venv/.runtime ## Run a scripted workflow through a sidecar of its own
	@$(BIN)/runtrace demo

test: .venv/.dev $(JS) ## Everything that needs no third-party server
	$(if $(JS),cd js && npm test --silent)
	$(BIN)/python $(PYTEST) -m "not backends"

test-backends: .venv/.dev $(JS) ## Real backends and a browser; needs Go and apt
	scripts/install-tool.sh jaeger otelcol phoenix docker-compose prometheus alertmanager chromium nginx
	$(BIN)/python -m pytest --quiet -m backends

test-lowest: .venv/.dev ## The plugin and both doors on the oldest dependencies that we allow
	$(UV) venv --clear .venv-lowest
	$(UV) pip install --python .venv-lowest --resolution lowest-direct --editable . --group test
	.venv-lowest/bin/python $(PYTEST) -k "not node" \
		tests/plugin tests/queue tests/processors tests/sidecar tests/faults/test_host*.py

# The floors in pyproject.toml, with the clients of their day. The OpenAI Agents SDK and Strands are
# at their floors in `make test`.
OLDEST := langgraph==1.2.7 pydantic-ai-slim==2.3.0 langchain==1.3.11 langchain-core==1.4.8 \
	langchain-openai==1.3.3 langchain-anthropic==1.4.8 openai==2.44.0 anthropic==0.116.0 \
	genai-prices==0.0.69

test-oldest: .venv/.dev ## The adapters on the oldest runtimes that we support
	$(UV) venv --clear .venv-oldest
	$(UV) pip install --python .venv-oldest --editable '.[openai,anthropic]' --group test $(OLDEST)
	.venv-oldest/bin/python $(PYTEST) tests/adapters --ignore tests/adapters/test_openai_agents.py \
		-m "not newest" -k "not openai_agents and not strands"

test-plugin: .venv/.dev ## The plugin's distribution alone, on the oldest and the newest that we can get
	$(call test-plugin-on,3.11,lowest-direct)
	$(call test-plugin-on,$$(scripts/newest-python.sh),highest)

# Takes a Python and a resolution. The plugin's own bounds count as direct only with --requirement.
define test-plugin-on
$(UV) venv --clear --python "$(1)" .venv-plugin
$(UV) pip install --python .venv-plugin --resolution $(2) --refresh-package runtrace-plugin \
	--requirement plugin/pyproject.toml --group test-plugin ./plugin
.venv-plugin/bin/python -c 'import sys, google.protobuf as p; print(sys.version, "protobuf", p.__version__)'
SIDECAR_PYTHON=$(BIN)/python .venv-plugin/bin/python $(PYTEST) -k "not node" -m "not backends" \
	tests/plugin tests/queue tests/faults/test_host_forks.py tests/faults/test_host_signals.py
endef

lint: .venv/.dev $(JS) proto dashboards js-contract ## Linters, type checkers, and whether generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(JS),cd js && npm run --silent lint)
	git diff --exit-code -- plugin/runtrace/v1 dashboards/*.json js/src/contract.ts

bench: .venv-bench/.done $(JS) ## All of the benchmark, or PARTS="cost reading"; needs Go and Node
	scripts/install-tool.sh otelcol chromium
	cd benchmarks/hosts && npm ci --silent --no-audit --no-fund
	.venv-bench/bin/python -m benchmarks $(PARTS)

faults: .venv/.dev ## Each fault, met by us and by opentelemetry-sdk
	$(BIN)/python -m benchmarks faults

jaeger: ## A local Jaeger: OTLP on 4317 and 4318, traces on 16686; needs Docker or Go
	@scripts/jaeger.sh

stack: deploy/.env ## The sidecar, Jaeger, Prometheus, Alertmanager and Grafana; needs Docker
	docker compose --file deploy/compose.yml up --build

deploy/.env:
	umask 077 && $(PYTHON) -c 'import secrets; [print(f"RUNTRACE_{name}={secrets.token_hex(16)}") \
		for name in ("TOKEN", "ADMIN_TOKEN")]' >$@

dashboards: .venv/.dev ## Regenerate dashboards/*.json
	$(BIN)/python dashboards/generate.py

# An old protoc on purpose: its output loads on every protobuf runtime that we allow.
proto: $(BIN)/uv ## Regenerate plugin/runtrace/v1
	$(UV) tool run --from grpcio-tools==1.63.2 --with 'setuptools<80' --with mypy-protobuf==3.6.0 \
		python -m grpc_tools.protoc -Iproto --python_out=plugin --mypy_out=quiet:plugin \
		proto/runtrace/v1/runtrace.proto

js-contract: .venv/.dev ## Regenerate js/src/contract.ts from plugin/runtrace/contract
	$(BIN)/python scripts/generate_js_contract.py

pins: $(BIN)/uv ## Update requirements-dev.txt after a change to pyproject.toml
	$(UV) pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements-dev.txt

js/node_modules/.package-lock.json: js/package-lock.json
	cd js && npm ci --silent --no-audit --no-fund

js/dist/index.js: js/node_modules/.package-lock.json $(wildcard js/src/*.ts)
	cd js && npm run --silent build

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $$(grep '^uv==' requirements-dev.txt)

.venv/.runtime: pyproject.toml requirements-dev.txt | $(BIN)/uv
	$(UV) pip install --compile-bytecode --constraint requirements-dev.txt --editable .
	@touch $@

.venv-bench/.done: pyproject.toml requirements-dev.txt | $(BIN)/uv
	$(UV) venv --clear .venv-bench
	$(UV) pip install --python .venv-bench --compile-bytecode --constraint requirements-dev.txt \
		--requirement pyproject.toml --all-extras --group bench --editable .
	@touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | $(BIN)/uv
	$(UV) pip install --compile-bytecode --requirement requirements-dev.txt --editable .
	@touch $@
