PYTHON ?= python3
BIN := .venv/bin
PYTEST := PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python -m pytest

.PHONY: install demo test test-long test-compose test-k8s dashboards lint benchmark gpu stubs keys

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trouper needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/trouper train ppo-cartpole --out $$run && $(BIN)/trouper eval $$run --episodes 100

test: install
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'not long'

# Whole learning runs, heavy simulators, and more cases of the tests on Ray.
test-long: install
	$(PYTEST) --numprocesses 2 --dist worksteal -m long

# Each brings a cluster up under the name trouper-test, on the current Docker engine or kubectl context, and removes it.
# LOAD_IMAGE is what gives IMAGE to Kubernetes, such as `kind load docker-image` or `docker push`. GRAFANA=0 leaves that out.
export IMAGE LOAD_IMAGE GRAFANA
test-compose test-k8s: test-%: install
	TROUPER_TEST_DEPLOYMENT=$* $(PYTEST) tests/deployed --exitfirst --capture=no --verbose

dashboards: install
	$(BIN)/python deploy/monitoring/make_dashboards.py deploy/monitoring/dashboards

# Both skip where torch sees no GPU.
gpu: install
	TROUPER_TEST_GPU=1 $(BIN)/python -m pytest tests/gpu
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: install
	PATH="$(CURDIR)/$(BIN):$$PATH" proto/generate.sh src

keys: install
	$(BIN)/python docs/make_keys.py

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py actors
	$(BIN)/python benchmarks/scale.py broadcast
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/collect.py
	$(BIN)/python benchmarks/service.py
