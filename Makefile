PYTHON ?= python3
BIN := .venv/bin
# The generator's version sets the floor for protobuf and grpcio, so an older one is kept apart.
GENERATOR := .venv-proto/bin
RELEASED_PROTO := tests/compatibility/released/proto.binpb
PYTEST := $(BIN)/pytest -q -n 2 -rsfE
LONG_TESTS := tests/jepsen tests/docs tests/examples tests/benchmarks
PROTOS := $(shell find proto -name '*.proto' | sort)
protoc = PATH="$(CURDIR)/$(GENERATOR):$$PATH" $(GENERATOR)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

.PHONY: install demo compile test test-long lint freeze format generate verify-generated clean

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/lint-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[lint]'
	touch $@

.venv-proto/installed: Makefile
	$(PYTHON) -m venv .venv-proto
	$(GENERATOR)/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0 buf-bin uv
	touch $@

demo: install
	$(BIN)/python -m examples.demo

# The tests start thousands of processes. Where PYTHONDONTWRITEBYTECODE is set, as in many images,
# each would otherwise compile the source again.
compile: install
	$(BIN)/python -m compileall -q raftsched jepsen benchmarks examples

test: compile
	$(PYTEST) $(addprefix --ignore=,$(LONG_TESTS))

test-long: compile
	$(PYTEST) $(LONG_TESTS)

lint: .venv/lint-installed .venv-proto/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(GENERATOR)/buf lint proto
	$(GENERATOR)/buf breaking proto --against $(RELEASED_PROTO)

# Adds what is new in the API to what later versions must keep. See docs/compatibility.md.
freeze: install .venv-proto/installed
	$(GENERATOR)/buf breaking proto --against $(RELEASED_PROTO)
	$(GENERATOR)/buf build proto --path proto/raftsched/v1 --exclude-source-info -o $(RELEASED_PROTO)
	$(BIN)/python -m tests.compatibility.surface

format: .venv/lint-installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

generate: .venv-proto/installed
	$(call protoc,.)

verify-generated: .venv-proto/installed
	rm -rf build/generated && mkdir -p build/generated
	$(call protoc,build/generated)
	for package in v1 internal; do \
		diff -r -x __pycache__ -x __init__.py build/generated/raftsched/$$package raftsched/$$package \
		|| exit 1; \
	done

clean:
	rm -rf .venv .venv-proto build

.PHONY: bench

build/bench/installed: pyproject.toml benchmarks/requirements.txt benchmarks/package.json
	@command -v npm >/dev/null || { echo "BullMQ and Restate need Node.js and npm; install them" >&2; exit 1; }
	$(PYTHON) -m venv build/bench/venv
	build/bench/venv/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	cp benchmarks/package.json build/bench/
	npm install --prefix build/bench --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel=error
	touch $@

# For a part of it: make bench ARGS="herd --rounds 1"
bench: build/bench/installed
	build/bench/venv/bin/python -m benchmarks $(ARGS)

.PHONY: simulate

SEEDS ?= 200
simulate: install
	$(BIN)/python -m jepsen.simulator --seeds $(SEEDS)

# For example: make jepsen FAULTS=kill,partition NODES=5 DURATION=300 SEED=7 WORKLOAD=ledger
.PHONY: jepsen
jepsen: install
	GRPC_VERBOSITY=ERROR $(BIN)/python -m jepsen run --workload $(or $(WORKLOAD),all) \
		--faults $(or $(FAULTS),all) --nodes $(or $(NODES),3) --duration $(or $(DURATION),60) \
		$(if $(SEED),--seed $(SEED)) $(if $(TLS),--tls) $(if $(FROM),--upgrade-from $(FROM))
