# Every target installs what it needs under the cache folder first. `make help` lists them.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/onnxd
ENV := $(CACHE)/env
PYTHON := "$(CACHE)/venv-test/bin/python"
MODELS_PYTHON := "$(CACHE)/venv-models/bin/python"
# Programs are named in full below, because make 4.3 does not search this PATH itself.
CMAKE := "$(ENV)/bin/cmake"
export PATH := $(ENV)/bin:$(PATH)

# A compiler takes up to 1.5 GB, so memory limits the jobs as well as cores.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemTotal/ { n = int($$2 / 1500000); \
	print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo)
BUILD := $(CMAKE) --build build --parallel $(JOBS)

.PHONY: build run test lint test-models bench operators-doc clean help \
	configure build-all test-deps models-deps

build: configure  ## Build build/bin/onnxd
	$(BUILD) --target onnxd

run: build  ## Serve the demo model, and any that were uploaded
	@mkdir -p model-repository
	@printf '\nGet a prediction from another terminal:\n\n  %s\n\n' \
		"'$(CURDIR)/build/bin/onnxd' infer digits '$(CURDIR)/config/demo/seven.npy'"
	@build/bin/onnxd serve --demo --model-repository model-repository $(ARGS)

test: build-all test-deps  ## Run the unit, conformance and end-to-end tests
	"$(ENV)/bin/ctest" --test-dir build --parallel $(JOBS) --output-on-failure
	$(PYTHON) -m pytest -q $(ARGS)

lint: configure test-deps  ## Check format, static analysis, types and layering
	$(PYTHON) scripts/lint.py $(ARGS)

test-models: build test-deps models-deps  ## Compare real models with ONNX Runtime (8 GB of files)
	$(MODELS_PYTHON) -m tests.models.zoo
	$(PYTHON) -m pytest -m slow -v tests/models $(ARGS)

bench: configure models-deps  ## Time the engine beside ONNX Runtime and OpenVINO
	$(BUILD) --target onnxd_test_engine
	$(MODELS_PYTHON) -m tests.benchmarks.engine $(ARGS)

operators-doc: configure test-deps  ## Write docs/operators.md from the operator registry
	$(BUILD) --target onnxd_test_engine
	$(PYTHON) -m tests.conformance.operators_doc

clean:  ## Remove the build. Uploaded models and installed dependencies stay.
	rm -rf build

help:  ## List these targets. Most take ARGS="..." for the program that they run.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

configure:
	@scripts/install-deps.sh build
	@test -f build/build.ninja || \
		$(CMAKE) -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$(ENV)" -DCMAKE_CXX_COMPILER=g++

build-all: configure
	$(BUILD)

test-deps:
	@scripts/install-deps.sh build test

models-deps:
	@scripts/install-deps.sh models
