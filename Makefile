.DEFAULT_GOAL := help
.PHONY: help setup engines demo up down test test-long test-no-cluster quick lint e2e kind-e2e test-gpu test-pythons test-sglang test-vllm test-vllm-gpu earlier-vllm pack-vllm pack-sglang bench bench-vllm bench-sglang bench-download bench-growth bench-restart bench-replacement bench-operator generate dist image

# PYTHON=python3 uses an interpreter that already has the dependencies, and installs nothing.
VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)
BASE_PYTHON ?= python3
IMAGE ?= weightcache-operator:dev
BUILD ?= docker build
SOURCES := $(CURDIR)/loader:$(CURDIR)/daemon:$(CURDIR)/operator:$(CURDIR)/deploy
WITH_SOURCES := MAKEFLAGS= PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}"
RUN := $(WITH_SOURCES) $(PYTHON)
# The oldest that the loader and the daemon run on, and the newest that torch has wheels for.
PYTHONS ?= 3.10 3.15
VLLM ?= 0.36.0
EARLIER_VLLM ?= 0.35.0
SGLANG ?= 1.0.1
WHICH ?= not long
# The engines' pins differ from ours, so each has an environment of its own.
VLLM_PYTHON := build/vllm/bin/python
SGLANG_PYTHON := build/sglang/bin/python

help: ## List these targets. ARGS=... passes arguments on.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: $(if $(filter $(VENV_PYTHON),$(PYTHON)),.venv/.installed) ## Create .venv

$(VENV_PYTHON):
	@$(BASE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "set BASE_PYTHON to Python 3.11 or newer")'
	$(BASE_PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(VENV_PYTHON)
	@# With no GPU, prefer the torch release that the tests run on. Any that fits will do.
	test -e /dev/nvidiactl || $(VENV_PYTHON) -m pip install --quiet torch==2.13.0 || true
	$(VENV_PYTHON) -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup ## Crash and roll out an engine under load, with and without the label
	$(RUN) -m tools.sandbox.demo $(ARGS)

up: setup ## Start a throwaway cluster with the chart, and leave it running
	@$(RUN) -m tools.sandbox.lasting up

down: setup ## End that cluster
	@$(RUN) -m tools.sandbox.lasting down

test: setup build/vllm/.$(VLLM) ## Run every test that this machine can, but for the long ones
	@# The tests start thousands of processes, and with PYTHONDONTWRITEBYTECODE each would compile our code.
	$(RUN) -m compileall -q loader daemon operator
	$(if $(ARGS),$(RUN) -m pytest -n auto --dist loadgroup -m '$(WHICH)' $(ARGS),$(MAKE) --jobs=2 --keep-going e2e test-no-cluster CLUSTERS=2)

test-long: earlier-vllm ## Run the engines' other formats and layouts, and the longer trials of crashes
	$(MAKE) --keep-going test-vllm test-sglang e2e WHICH=long
	$(RUN) -m pytest -m long --cluster=local-with-image-volumes tests/e2e/test_oci.py tests/e2e/test_gpu_routes.py
	$(RUN) -m pytest -m long --cluster=local-with-mixed-runtimes tests/e2e/test_image_volumes.py
	$(RUN) -m pytest --cluster=local-ipv6 tests/e2e/test_main_job.py tests/e2e/test_warm_up.py \
		tests/e2e/test_vllm.py::test_a_model_on_two_nodes_is_one_replica_and_its_engines_bind_by_rank

# The cluster's tests mostly wait, so these run beside them.
test-no-cluster: setup build/vllm/.$(VLLM)
	$(RUN) -m pytest -n auto --dist loadgroup --ignore tests/e2e
	$(MAKE) --jobs=1 --keep-going test-vllm test-sglang

quick: setup ## Run ruff, mypy and the tests that need no cluster, engine or keeper
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -m pytest --quiet -n auto --dist loadgroup tests/unit $(ARGS)

lint: setup ## Run ruff, mypy, helm lint and actionlint, and check the imports' direction and the generated files
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache --no-logo
	$(RUN) -m tools.sandbox.programs helm lint --strict charts/weightcache
	$(RUN) -m tools.sandbox.programs actionlint .github/workflows/*.yaml
	$(RUN) -m tools.generate --check

e2e: setup build/vllm/.$(VLLM) ## Run the cluster tests; CLUSTERS=2 starts two, and ARGS=--kubeconfig=FILE uses your own
	$(RUN) -m pytest -m '$(WHICH)' tests/e2e $(if $(CLUSTERS),-n $(CLUSTERS) --dist loadfile --no-loadscope-reorder) $(ARGS)

kind-e2e: setup ## Run the cluster tests on kind
	$(RUN) -m pytest tests/e2e --cluster=kind $(ARGS)

# test_services.py has no GPU test, and needs a package that a GPU machine may lack.
test-gpu: setup ## Run the tests that need a GPU
	$(RUN) -m pytest -m gpu --require-gpu tests/integration tests/gpu --ignore tests/integration/test_services.py $(ARGS)

test-pythons: setup ## Test the wheel's loader and daemon on each of PYTHONS
	$(RUN) -m pytest tests/install/test_pythons.py --pythons='$(PYTHONS)' --capture=no $(ARGS)

test-sglang: build/sglang/.$(SGLANG) ## Test with the official wheel of SGLang, release SGLANG, on the CPU
	$(WITH_SOURCES) $(SGLANG_PYTHON) -m pytest -n 2 -m '$(WHICH)' tests/sglang $(ARGS)

test-vllm: build/vllm/.$(VLLM) ## Test with the official wheel of vLLM, release VLLM, on the CPU
	$(WITH_SOURCES) $(VLLM_PYTHON) -m pytest -n 2 -m 'not gpu and $(WHICH)' tests/vllm $(ARGS)

test-vllm-gpu: setup ## Test every quantization on a GPU; PYTHON needs vLLM
	$(RUN) -m pytest -n 12 -m 'not alone' --require-gpu tests/vllm --ignore tests/vllm/test_quantizations.py $(ARGS)
	$(RUN) -m pytest -m alone --require-gpu tests/vllm $(ARGS)

engines: build/vllm/.$(VLLM) build/sglang/.$(SGLANG) ## Install vLLM and SGLang, for the tests

build/vllm/.$(VLLM): | $(filter $(VENV_PYTHON),$(PYTHON))
	$(PYTHON) -m venv --clear build/vllm
	$(VLLM_PYTHON) -m pip install --quiet --no-deps vllm==$(VLLM)
	@# Its GPU libraries are gigabytes that a CPU cannot use.
	sed -n '/extra ==/d; s/^Requires-Dist: //p' build/vllm/lib/*/site-packages/vllm-*.dist-info/METADATA \
		| grep -viE '^(torch|flashinfer|nvidia|.*-kernels|tilelang|tokenspeed|pynv|fastsafetensors|instanttensor)' \
		| $(VLLM_PYTHON) -m pip install --quiet --no-warn-conflicts --requirement /dev/stdin \
		torch==2.13.0 torchvision==0.28.0 triton grpcio xxhash pytest pytest-timeout pytest-xdist
	@# Images need none of the compiled operators that this describes, which a CPU build of torch cannot load.
	truncate --size=0 build/vllm/lib/*/site-packages/torchvision/_meta_registrations.py
	touch $@

earlier-vllm: build/earlier-vllm/.$(EARLIER_VLLM) ## Install the release that upgrades start from

build/earlier-vllm/.$(EARLIER_VLLM): | setup
	@# It runs on the packages of build/vllm, which lack only orjson.
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(@D) vllm==$(EARLIER_VLLM) orjson
	touch $@

build/sglang/.$(SGLANG): | $(filter $(VENV_PYTHON),$(PYTHON))
	$(PYTHON) -m venv --clear build/sglang
	$(SGLANG_PYTHON) -m pip install --quiet --no-deps sglang==$(SGLANG) torchvision==0.28.0
	@# Of all that it asks for, a CPU needs only what tests/sglang/requirements.txt names.
	sed -n '/extra ==/d; s/\[.*\]//; s/^Requires-Dist: //p' build/sglang/lib/*/site-packages/sglang-*.dist-info/METADATA \
		| grep -v '^torch' | $(SGLANG_PYTHON) -m pip install --quiet --no-warn-conflicts --constraint /dev/stdin \
		--requirement tests/sglang/requirements.txt
	truncate --size=0 build/sglang/lib/*/site-packages/torchvision/_meta_registrations.py
	touch $@

pack-vllm: setup ## Pack vLLM for a GPU machine with no network; ARGS=--help says how
	$(RUN) -m tools.pack vllm $(VLLM) $(ARGS)

pack-sglang: setup ## Pack SGLang likewise
	$(RUN) -m tools.pack sglang $(SGLANG) $(ARGS)

bench: setup ## Measure fill, attach, restarts and memory on a GPU, and draw the chart
	$(if $(filter $(VENV_PYTHON),$(PYTHON)),$(PYTHON) -m pip install --quiet --editable '.[bench]')
	$(RUN) -m tests.bench $(ARGS)

bench-vllm: setup ## Measure vLLM's starts and crashes on a GPU, beside a disk load and `vllm preload`; PYTHON needs vLLM
	$(RUN) -m tests.bench.vllm_starts $(ARGS)

bench-sglang: setup ## Measure SGLang's restarts and its standby on a GPU, beside a disk load; PYTHON needs SGLang
	$(RUN) -m tests.bench.sglang_starts $(ARGS)

bench-download: setup ## Measure a download from an S3 server on loopback, beside rclone
	$(RUN) -m tests.bench.download $(ARGS)

bench-growth: setup ## Measure how time grows with the number of leases and of tensors
	$(RUN) -m tests.bench.growth $(ARGS)

bench-restart: setup ## Measure the time from a kill to the first token
	$(RUN) -m tests.bench.restart $(ARGS)

bench-replacement: setup ## Measure the time from a pod's deletion to the first token, in a local cluster
	$(RUN) -m tests.bench.replacement $(ARGS)

bench-operator: setup ## Measure the operator with 500 caches, in a local cluster
	$(RUN) -m tests.scale $(ARGS)

generate: setup ## Write the CRD, the plain manifests, the API reference and the protobuf descriptors
	$(RUN) -m tools.generate

dist: setup ## Build the wheel and the chart's archive, in dist/
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(RUN) -m tools.sandbox.programs helm package charts/weightcache --destination dist

image: ## Build the operator's image, named IMAGE; BUILD='buildah build' needs no Docker
	$(BUILD) --tag $(IMAGE) --file deploy/Dockerfile $(ARGS) .
