# Each target installs what it needs into $(VENV), and again whenever setup.cfg changes.
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= $(PYTHON)
OLDEST := .venv-oldest
RUN := $(VENV)/bin/python -m
PYTEST := $(RUN) pytest -n 2 --dist worksteal
NOTEBOOKS := PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python notebooks/run.py
CORE := --ignore tests/card --ignore tests/hosts --ignore tests/integrations --ignore tests/packaging --ignore tests/peers
# What leans most on Numba and the CUDA packages, and enough of the rest to train and save a model.
OLDEST_TESTS ?= $(addprefix tests/, gpu_rig cpu cuda/test_kernels.py cuda/test_kernels_scalar.py cuda/test_linking.py \
	control/test_foreign.py control/test_semantics.py extending/test_kernels.py inference/test_predictor.py \
	inference/test_users_process.py robustness/test_concurrency.py robustness/test_numba_traps.py saving \
	scalar/test_kernels.py training/test_devices.py training/test_fit.py test_check.py test_importing.py)

.PHONY: demo test test-all test-random test-oldest test-integrations test-packaging test-peers test-card test-arm test-windows
.PHONY: lint docs notebooks refresh-notebooks accuracy bench bench-neighbours launches evidence card test-gpu

demo: $(VENV)/.plot
	$(RUN) nnjit demo

test: $(VENV)/.test
	$(PYTEST) -m "not full" $(CORE)

test-all: $(VENV)/.test
	$(PYTEST) $(CORE)

# The tests of `test`, with new and more examples. SEED repeats a run, and ARGS goes to pytest.
test-random: $(VENV)/.test
	@seed=$(or $(SEED),$$($(VENV)/bin/python -c "import secrets; print(secrets.randbelow(2**31))")); \
	repeat="The seed is $$seed. To repeat this run: make test-random SEED=$$seed"; echo "$$repeat"; \
	NNJIT_TEST_SEED=$$seed $(PYTEST) --hypothesis-seed=$$seed --timeout=3000 -m "not full" $(CORE) $(ARGS); \
	status=$$?; echo "$$repeat"; exit $$status

# A cross-section of `test`, on the oldest packages that are supported. They need Python 3.11 or 3.12.
# OLDEST_TESTS=tests runs all of `test`.
test-oldest: $(OLDEST)/.test
	$(OLDEST)/bin/python -m pytest -n 2 --dist worksteal -m "not full" $(CORE) $(OLDEST_TESTS)

test-integrations: $(addprefix $(VENV)/., test integrations mpi onnx sklearn)
	$(PYTEST) tests/integrations

# PYTHONS lists the interpreters to install into; by default it is the one that runs the tests.
test-packaging: $(VENV)/.test $(VENV)/.packaging
	PYTHONS="$(PYTHONS)" OLDEST_PYTHON="$(OLDEST_PYTHON)" $(PYTEST) tests/packaging

test-peers: $(VENV)/.test $(VENV)/.peers
	$(PYTEST) tests/peers

test-card: $(VENV)/.test $(VENV)/.peers
	$(PYTEST) tests/card

# These two emulate another host, and take too long for CI.
test-arm: | $(VENV)/bin/python
	$(RUN) tests.hosts arm

test-windows: | $(VENV)/bin/python
	$(RUN) tests.hosts windows

lint: $(VENV)/.test $(VENV)/.lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

notebooks: $(addprefix $(VENV)/., cuda download plot notebooks)
	$(NOTEBOOKS)

# The run before this one leaves nothing to compile.
refresh-notebooks: notebooks
	$(NOTEBOOKS) --save

docs: $(VENV)/.test $(VENV)/.sklearn
	$(RUN) tests.manual.reference

accuracy: $(VENV)/.download
	$(RUN) benchmarks.accuracy

bench: $(VENV)/.peers $(VENV)/.sklearn $(VENV)/.mpi
	$(RUN) benchmarks.training
	$(RUN) benchmarks.training --specialize --workloads tiny
	$(RUN) benchmarks.precision
	$(RUN) benchmarks.steps
	$(RUN) benchmarks.nets
	$(RUN) benchmarks.sizes
	$(RUN) benchmarks.imported
	$(RUN) benchmarks.footprint
	$(RUN) benchmarks.sweep
	$(RUN) benchmarks.loops
	$(RUN) benchmarks.inference
	$(RUN) benchmarks.specialized
	$(RUN) benchmarks.scikit_learn
	$(RUN) benchmarks.scaling
	$(RUN) benchmarks.contention
	$(RUN) benchmarks.distributed

bench-neighbours: $(VENV)/.peers
	$(RUN) benchmarks.neighbours

launches: $(VENV)/.test
	@$(RUN) tests.cuda.launches

evidence: $(VENV)/.test
	@$(RUN) tests.cuda.evidence

# These two need a real card. They use the current interpreter as it is, and install nothing.
card:
	$(PYTHON) -m benchmarks.card $(ARGS)

test-gpu:
	$(PYTHON) -m pytest --gpu $(CORE)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: setup.cfg | $(VENV)/bin/python
	$(RUN) pip install --quiet --editable ".[$*]"
	@touch $@

$(OLDEST)/.test: setup.cfg tests/packaging/oldest.txt
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --requirement tests/packaging/oldest.txt --editable ".[cuda12,test-tools]"
	@touch $@

.NOTPARALLEL:
