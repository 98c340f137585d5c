PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint $(CONSTRAINTS)
PYTEST := PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python -m pytest

.PHONY: install demo test test-long test-lowest test-mjlab test-compose test-k8s dashboards lint benchmark gpu stubs keys

install: $(VENV)/installed

# Trouper alone. On Linux, PyPI's torch brings gigabytes of CUDA, so a machine with no GPU first tries the CPU build.
$(VENV)/core-installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("Trouper needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		$(PIP) --no-deps --retries 0 --timeout 15 --index-url https://download.pytorch.org/whl/cpu torch 2>/dev/null || \
		echo "PyTorch's index can't be reached, so torch comes from PyPI"; fi
	$(PIP) --editable .
	touch $@

$(VENV)/installed: $(VENV)/core-installed
	$(PIP) --editable '.[dev]'
	touch $@

demo: $(VENV)/core-installed
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/trouper train ppo-cartpole resources.actors=2 --out $$run && $(BIN)/trouper eval $$run --episodes 100

test: install
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'not long'

# The other tests of equal weights and recovery, short learning runs, and heavy simulators. CI runs these too.
test-long: install
	$(PYTEST) --numprocesses 2 --dist worksteal -m long

# mjlab needs an older MuJoCo than the other envs do, so it has an environment of its own, on top of the usual one.
test-mjlab: install
	$(BIN)/python -m venv .venv-mjlab
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-mjlab/bin/python -c 'import site; print(site.getsitepackages()[0])')/usual.pth"
	.venv-mjlab/bin/python -m pip install --quiet $(PIP_FLAGS) mjlab==1.6.1 "$$(grep -o '^torch==[0-9.]*' $(CONSTRAINTS))"
	.venv-mjlab/bin/python -c 'import mjlab'
	.venv-mjlab/bin/python -m pytest tests/envs/test_mjlab.py

# `make test` in an environment of its own, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: build/lowest.txt
	$(MAKE) test VENV=.venv-lowest CONSTRAINTS=build/lowest.txt

build/lowest.txt: pyproject.toml .ci/lowest.py
	mkdir -p build
	$(PYTHON) .ci/lowest.py > $@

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
	$(BIN)/python docs/make_choosing.py

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py actors
	$(BIN)/python benchmarks/scale.py shards
	$(BIN)/python benchmarks/scale.py broadcast
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/collect.py
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/scheduling.py
	$(BIN)/python benchmarks/preemption.py
