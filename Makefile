# Every target installs what it needs under the cache folder first. `make help` lists them.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/onnxd
ENV := $(CACHE)/env
SYSROOT := $(ENV)/$(shell uname -m)-conda-linux-gnu/sysroot
DEPLOY_TOOLS := $(CACHE)/env-deploy/bin
PREFIX ?= $(HOME)/.local
IMAGE ?= onnxd:0.1.0
PYTHON := "$(CACHE)/venv-test/bin/python"
MODELS_PYTHON := "$(CACHE)/venv-models/bin/python"
# Programs are named in full below, because make 4.3 does not search this PATH itself.
CMAKE := "$(ENV)/bin/cmake"
# The last folder has ar and strip, for machines that have none of their own.
export PATH := $(ENV)/bin:$(PATH):$(ENV)/$(shell uname -m)-conda-linux-gnu/bin

# A compiler takes up to 1.5 GB, so memory limits the jobs as well as cores.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemTotal/ { n = int($$2 / 1500000); \
	print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo)
BUILD := $(CMAKE) --build build --parallel $(JOBS)

.PHONY: build run test lint test-models bench operators-doc clean help
.PHONY: package test-package install image bench-image manifests test-deploy
.PHONY: configure build-all test-deps sanitizer-deps models-deps deploy-deps

build: configure  ## Build build/bin/onnxd
	$(BUILD) --target onnxd

run: build  ## Serve the demo model, and any that were uploaded
	@build/bin/onnxd serve --demo --model-repository model-repository $(ARGS)

test: build-all test-deps  ## Run the unit, conformance and end-to-end tests
	"$(ENV)/bin/ctest" --test-dir build --parallel $(JOBS) --output-on-failure
	$(PYTHON) -m pytest -q $(ARGS)

lint: configure test-deps  ## Check format, static analysis, locks, types and layering
	$(PYTHON) scripts/lint.py $(ARGS)

test-models: build-all test-deps models-deps  ## Compare real models with their oracles (13 GB of files)
	@scripts/install-deps.sh clients
	$(MODELS_PYTHON) -m tests.models.zoo
	$(MODELS_PYTHON) -m tests.models.task_zoo
	$(MODELS_PYTHON) -m tests.models.generator_zoo
	$(PYTHON) -m pytest -m slow -v tests/models tests/docs $(ARGS)

bench: configure test-deps models-deps  ## Time the engine beside ONNX Runtime and OpenVINO
	$(BUILD) --target onnxd_test_engine $(if $(filter x86_64,$(shell uname -m)),hide_avx512)
	$(MODELS_PYTHON) -m tests.benchmarks.engine $(ARGS)

.PHONY: bench-check bench-serving bench-generation test-clients
bench-generation: build test-deps models-deps  ## Time generation and speech beside GenAI, llama.cpp and faster-whisper
	@scripts/install-deps.sh llama
	$(PYTHON) -m tests.benchmarks.generation $(ARGS)

.PHONY: bench-python
bench-python: configure test-deps  ## Time a call from Python beside ONNX Runtime's
	$(BUILD) --target onnxd_python
	$(PYTHON) -m tests.benchmarks.python_call

bench-check: build test-deps models-deps  ## Time onnxd check on a small model and a large one
	$(MODELS_PYTHON) -m tests.models.zoo vgg16
	$(PYTHON) -m tests.benchmarks.check

bench-serving: build test-deps models-deps  ## Time the server under load, beside KServe and Infinity
	@scripts/install-deps.sh clients
	$(BUILD) --target onnxd_test_engine load_generator
	$(MODELS_PYTHON) -m tests.models.zoo resnet50 minilm minilm-optimized
	$(MODELS_PYTHON) -m tests.models.task_zoo minilm
	$(PYTHON) -m tests.benchmarks.serving $(ARGS)

test-clients: build test-deps models-deps  ## Call the server with other projects' clients and tools
	@scripts/install-deps.sh clients deploy
	$(PYTHON) -m pytest -m slow tests/clients/test_clients.py \
	  tests/clients/test_pipeline_clients.py $(ARGS)
	"$(CACHE)/venv-clients/bin/python" -m pytest -m slow tests/clients \
	  --ignore tests/clients/test_clients.py --ignore tests/clients/page \
	  --ignore tests/clients/test_pipeline_clients.py $(ARGS)

.PHONY: fuzz differential test-sanitized fuzzers
fuzz: fuzzers build-all  ## Try 100,000 random graphs, then each fuzzer for 20 minutes
	$(if $(ARGS),,$(PYTHON) -m tests.differential)
	$(PYTHON) -m tests.fuzz $(ARGS)

differential: configure test-deps  ## Compare 100,000 random graphs with and without rewrites
	$(BUILD) --target onnxd_test_engine
	$(PYTHON) -m tests.differential $(ARGS)

test-sanitized: fuzzers build/thread/build.ninja build  ## Run the short tests under sanitizers
	$(CMAKE) --build build/thread --parallel $(JOBS) --target onnxd thread_pool_test
	$(PYTHON) -m pytest -q -m slow tests/fuzz $(ARGS)

fuzzers: build/address/build.ninja
	$(CMAKE) --build build/address --parallel $(JOBS) --target model_fuzzer grpc_fuzzer rest_fuzzer \
		tokenizer_fuzzer template_fuzzer csv_fuzzer image_fuzzer audio_fuzzer

# Clang takes the standard library and the C library from the GCC of the plain build.
build/%/build.ninja: | sanitizer-deps
	$(CMAKE) -S . -B $(@D) -G Ninja -DONNXD_SANITIZE=$* -DCMAKE_PREFIX_PATH="$(ENV)" \
		-DCMAKE_CXX_COMPILER="$(CACHE)/env-sanitizers/bin/clang++-22" \
		-DCMAKE_CXX_FLAGS="--gcc-toolchain=$(ENV) --sysroot=$(SYSROOT)"

.PHONY: soak test-page
MINUTES ?= 20
soak: build test-deps  ## Kill a server 200 times, watch its memory, and load it for MINUTES=20
	SOAK_MINUTES=$(MINUTES) $(PYTHON) -m pytest -m slow -v -s tests/e2e/test_durability.py \
	  tests/e2e/test_soak.py tests/e2e/test_on_demand.py $(ARGS)

.PHONY: test-faults
test-faults: build test-deps  ## Fail each file-system call of the store in turn
	$(BUILD) --target onnxd_failing_files
	$(PYTHON) -m pytest -m slow -v tests/e2e/test_storage_faults.py $(ARGS)

test-page: build  ## Drive the web page in the Chromium on PATH
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	  { echo "This needs Chromium on PATH, as from: apt-get install chromium" >&2; exit 1; }
	@scripts/install-deps.sh clients
	"$(CACHE)/venv-clients/bin/python" -m pytest -m slow -v tests/clients/page $(ARGS)

.PHONY: arm-kernels test-arm
arm-kernels:  ## Cross-compile the kernels for Arm
	@scripts/install-deps.sh build arm
	@test -f build-arm/build.ninja || $(CMAKE) -S . -B build-arm -G Ninja \
		--toolchain tests/arm/toolchain.cmake -DONNXD_CACHE="$(CACHE)" -DONNXD_BUILD_SERVER=OFF
	$(CMAKE) --build build-arm --parallel $(JOBS) --target onnxd_kernels

KERNEL_TESTS := $(basename $(notdir $(wildcard tests/engine/kernels/*_test.cc)))
test-arm: arm-kernels  ## Cross-compile the kernels' tests too, and run them under qemu-user
	$(CMAKE) --build build-arm --parallel $(JOBS) --target $(KERNEL_TESTS)
	printf '%s\n' $(KERNEL_TESTS) >build-arm/kernel-tests
	"$(ENV)/bin/ctest" --test-dir build-arm --tests-from-file "$(CURDIR)/build-arm/kernel-tests" \
		--parallel $(JOBS) --no-tests=error --output-on-failure $(ARGS)

operators-doc: configure test-deps  ## Write docs/operators.md from the operator registry
	$(BUILD) --target onnxd_test_engine
	$(PYTHON) -m tests.conformance.operators_doc

package: build  ## Write a relocatable archive into build/package
	"$(ENV)/bin/python" scripts/package.py

test-package: package test-deps  ## Try the archive, `make install` and the installed library
	$(PYTHON) -m pytest -m slow tests/deploy/test_package.py $(ARGS)

.PHONY: wheel wheel-files wheel-binaries test-wheel
wheel: wheel-binaries  ## Write the Python package into build/wheel
	rm -rf build/wheel
	"$(ENV)/bin/python" -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	@du --apparent-size --si build/wheel/*.whl

# What pip runs, through scripts/wheel_backend.py.
wheel-files: wheel-binaries
	"$(ENV)/bin/python" scripts/wheel_files.py

wheel-binaries: configure
	@scripts/install-deps.sh nanobind
	$(BUILD) --target onnxd onnxd_python

test-wheel: wheel test-deps  ## Install the wheel, and try it alone and beside other libraries
	@scripts/install-deps.sh models wheel
	$(PYTHON) -m pytest -m slow tests/wheel $(ARGS)

install: package  ## Install the program under PREFIX, which is ~/.local by default
	mkdir -p "$(PREFIX)/bin" "$(PREFIX)/lib"
	rm -rf "$(PREFIX)/lib/onnxd"
	cp -r build/package/onnxd "$(PREFIX)/lib/"
	ln -sf ../lib/onnxd/bin/onnxd "$(PREFIX)/bin/"

image:  ## Build the container image named by IMAGE
	scripts/build-image.sh $(IMAGE) $(ARGS)

bench-image: test-deps  ## Try the image that buildah built, and report its size and start-up time
	$(PYTHON) -m tests.deploy.image $(IMAGE)

manifests: deploy-deps  ## Write deploy/kubernetes/onnxd.yaml from the Helm chart
	{ echo '# Written by `make manifests` from the Helm chart. It needs a Secret for the admin token:'; \
	  echo '#   kubectl create secret generic onnxd-admin --from-literal=token=$$(openssl rand -hex 20)'; \
	  "$(DEPLOY_TOOLS)/helm" template onnxd deploy/helm/onnxd --set auth.adminTokenSecret=onnxd-admin; \
	} >deploy/kubernetes/onnxd.yaml

test-deploy: package test-deps deploy-deps  ## Try the package and the deployment files on real tools
	PATH="$(DEPLOY_TOOLS):$$PATH" $(PYTHON) -m pytest -m slow tests/deploy \
	  tests/e2e/test_completion.py $(ARGS)

clean:  ## Remove the build. Uploaded models and installed dependencies stay.
	rm -rf build build-arm

help:  ## List these targets. Most take ARGS="..." for the program that they run.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

configure:
	@scripts/install-deps.sh build onnx
	@test -f build/build.ninja || \
		$(CMAKE) -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$(ENV)" -DCMAKE_CXX_COMPILER=g++ \
			-DPython_EXECUTABLE="$(ENV)/bin/python"

build-all: configure test-deps
	$(BUILD)

test-deps:
	@scripts/install-deps.sh build test

sanitizer-deps:
	@scripts/install-deps.sh build onnx test sanitizers

models-deps:
	@scripts/install-deps.sh models rivals

deploy-deps:
	@scripts/install-deps.sh deploy
