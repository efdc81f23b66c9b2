PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ENGINE_SOURCES := $(shell find kps/engine/csrc -type f)
CXX_FILES = $(shell find kps/engine/csrc ops tests benchmarks -name '*.cc' -o -name '*.h')
OTHERS := build/venv-jax-torch
ON_EACH := tests/manual tests/one_line tests/sharded_state tests/keras_jobs tests/tables tests/elastic tests/differential tests/backends tests/release/test_release.py::test_training_goes_on_to_the_weights_that_it_would_have_reached
# One more process than two cores, since many tests wait for a timeout.
PYTEST = pytest -n 3 --dist worksteal $(if $(LEDGER),--ledger=$(LEDGER))
# The wheel has ops for these, and for any that SHIP names. There is one jaxlib for each version of
# XLA's FFI. tensorflow-cpu has no wheel for Arm, where tensorflow itself is the CPU build.
TENSORFLOW := 2.22
FRAMEWORKS := tensorflow==$(TENSORFLOW).* $(if $(filter x86_64,$(shell uname -m)),tensorflow-cpu==$(TENSORFLOW).*) \
  jaxlib==0.10.2 jaxlib==0.11.2 jaxlib==0.12.1 jaxlib==0.12.2
export TF_CPP_MIN_LOG_LEVEL ?= 2

demo: $(VENV)/installed-demo ## Train on 2 workers and 1 ps task
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/kps run -n 2 --servers 1 examples/keras_mnist.py

test: $(VENV)/installed ## Every feature once, in a few minutes
	$(BIN)/kps build
	$(BIN)/$(PYTEST) -m quick

test-all: test build/keras-hub/installed ## Every test on every back end, in every mode
	$(BIN)/$(PYTEST) -m 'not quick'
	$(MAKE) test-fabric test-backends

# Keras on torch traces nothing, and so is the quickest. It therefore comes before the others.
test-once: LEDGER = build/ledger.jsonl
test-once: $(OTHERS)/installed ## Every test but the slow ones, on at least one back end
	rm -f $(LEDGER)
	$(MAKE) test LEDGER=$(LEDGER)
	$(OTHERS)/bin/python -m kps build
	KERAS_BACKEND=torch $(OTHERS)/bin/$(PYTEST) tests/frameworks $(ON_EACH)
	$(BIN)/$(PYTEST) -m 'not quick'
	KERAS_BACKEND=jax $(OTHERS)/bin/$(PYTEST) $(ON_EACH)
	cd tests && ../$(BIN)/python -m harness.ledger ../$(LEDGER)
	$(MAKE) test-fabric

test-backends: $(OTHERS)/installed ## JAX and PyTorch, and Keras's tests on both, with no TensorFlow
	$(OTHERS)/bin/python -m kps build
	KERAS_BACKEND=torch $(OTHERS)/bin/$(PYTEST) tests/frameworks
	KERAS_BACKEND=torch $(OTHERS)/bin/$(PYTEST) $(ON_EACH) $(SELECT)
	KERAS_BACKEND=jax $(OTHERS)/bin/$(PYTEST) $(ON_EACH) $(SELECT)

test-fabric: $(VENV)/installed ## The jobs' main tests again, over libfabric's tcp provider
	$(BIN)/$(PYTEST) --over-rdma

test-rdma: $(VENV)/installed ## Sums, training and a kill over real verbs, on soft-RoCE in QEMU
	$(BIN)/kps build
	tests/rdma/run.sh $(BIN)/pytest -v tests/rdma/test_verbs.py

lint: $(VENV)/installed ## Check style, types and layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p kps
	$(BIN)/mypy examples benchmarks
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

docs: $(VENV)/installed ## The manual as a site, in build/site
	$(BIN)/mkdocs build

wheel: ## One manylinux wheel in dist/, which needs no compiler; SHIP='tensorflow==2.19.*' adds ops
	PYTHON=$(PYTHON) .ci/wheel $(foreach each,$(FRAMEWORKS) $(SHIP),'$(each)')

release: ## The files of a release in dist/, from the last commit; needs micromamba, mamba or conda
	PYTHON=$(PYTHON) .ci/release

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

test-engine: ## The C++ tests under ASan, UBSan and TSan; needs doctest's and libfabric's headers
	$(MAKE) -s -j2 -f tests/engine/Makefile SANITIZE=address,undefined
	$(MAKE) -s -j2 -f tests/engine/Makefile SANITIZE=thread run simulated-gpu

test-gpu-engine: ## The GPU pipeline and its bandwidth on real GPUs; needs only g++ and CUDA's runtime
	$(MAKE) -s -j$(shell nproc) -f tests/engine/Makefile SANITIZE= gpu

test-gpu: test-gpu-engine ## And training on them, offline, with the frameworks that PYTHON has
	PYTHON=$(PYTHON) tests/gpu/run.sh

test-differential: $(VENV)/installed ## A thousand random Keras programs against one process
	$(BIN)/kps build
	$(BIN)/$(PYTEST) tests/differential --programs 1000 --scripts 1000

test-torch-loops: $(OTHERS)/installed ## A thousand random PyTorch loops against one process
	KERAS_BACKEND=torch $(OTHERS)/bin/$(PYTEST) tests/frameworks/test_torch_loops.py --loops 1000

test-versions: ## The core tests on the oldest, a middle and the newest TensorFlow
	PYTHON=$(PYTHON) tests/versions.sh

test-install: ## Install the wheel with no compiler, then by path and from git, and change frameworks
	PYTHON=$(PYTHON) tests/install.sh

test-image: ## Build the images, and train in them
	tests/image.sh

bench: $(VENV)/installed $(OTHERS)/installed build/peers/installed ## kps beside its peers; needs root
	$(BIN)/kps build
	$(OTHERS)/bin/python -m kps build
	$(BIN)/python -m benchmarks $(CASES)

compare: $(VENV)/installed ## The checkout's speed beside that of COMMIT, in a few minutes; needs root
	$(BIN)/python -m benchmarks.compare $(or $(COMMIT),HEAD)

chaos: $(VENV)/installed ## Train through faults; needs root, nftables and Debian's dataset-fashion-mnist
	$(BIN)/kps build
	$(BIN)/python -m benchmarks detection regrouping pace chaos same_model
	$(BIN)/pytest -s tests/elastic/test_storm.py --faults 1000

# The Keras that keras-hub needs, which its test puts before the other on the path.
build/keras-hub/installed: $(VENV)/installed
	$(BIN)/pip install -q huggingface-hub 'keras-hub==0.32.*' safetensors
	$(BIN)/pip install -q --no-deps --upgrade --target $(@D) 'keras==3.15.*'
	touch $@

build/peers/installed:
	PYTHON=$(PYTHON) benchmarks/setup_peers.sh build/peers

$(VENV)/installed: pyproject.toml setup.py $(ENGINE_SOURCES)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[tensorflow,test,cuda-headers,ray,tuning,docs,dev]'
	touch $@ $@-demo

# Both environments build the engine in the same place, so they must not do that at once.
$(OTHERS)/installed: pyproject.toml setup.py $(ENGINE_SOURCES) | $(if $(CI),$(VENV)/installed)
	test -x $(OTHERS)/bin/pip || $(PYTHON) -m venv $(OTHERS)
	$(OTHERS)/bin/pip install -q torch==2.13.0 -e '.[jax,test-backends]'
	touch $@

$(VENV)/installed-demo: pyproject.toml setup.py $(ENGINE_SOURCES)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[tensorflow,examples]'
	touch $@

.PHONY: demo test test-all test-once test-backends test-fabric test-rdma lint docs wheel release format test-engine test-gpu-engine test-gpu test-differential test-torch-loops test-versions test-install test-image bench compare chaos
