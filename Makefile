# Every target sets up what it needs, in $(VENV).

PYTHON ?= python3
VENV ?= .venv
# The torch to install, for example TORCH=torch==2.11.0.
TORCH ?= torch>=2.11
# Arguments for the demo, pytest or the benchmark.
ARGS ?=
# ON makes the linter fail, where it would leave out the CUDA hosts.
LINT_CUDA ?= AUTO

BIN := $(abspath $(VENV))/bin
BUILD := build/$(notdir $(VENV))
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
BUILD_TOOLS := 'setuptools>=77' 'cmake>=3.25' ninja
WHEEL := build/wheel
LINT := $(BUILD)/lint
SANITIZED := $(abspath $(BUILD))/sanitized
PROJECT_PATH = $(CURDIR)/torch_knn;$$($(BIN)/python -c 'import torch; print(torch.utils.cmake_prefix_path)')
CPP_SOURCES = $(shell find csrc examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

export PATH := $(BIN):$(PATH)
export TORCH_KNN_BUILD_DIR := $(BUILD)/library

.PHONY: build demo wheel test cpp-tests installs sanitize sanitize-cpu benchmark sweep
.PHONY: docs lint lint-python lint-cpp format clean

build: $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Without a GPU, the kernels would only make the first run longer.
demo: export TORCH_KNN_CUDA ?= $(if $(shell nvidia-smi -L 2> /dev/null),AUTO,OFF)
demo: build
	$(BIN)/python examples/embed.py --picture demo.png $(ARGS)

# Machine code also runs on later cards of its major version, and the PTX on all later ones.
# The environment is the wheel's own, so that TORCH holds whatever $(VENV) has.
wheel:
	$(PYTHON) -m venv $(WHEEL)/environment
	$(WHEEL)/environment/bin/pip install --quiet --no-compile '$(TORCH)' $(BUILD_TOOLS)
	TORCH_KNN_CUDA=ON TORCH_CUDA_ARCH_LIST="7.5 8.0 9.0 10.0 12.0+PTX" TORCH_KNN_BUILD_DIR=$(WHEEL)/library \
		$(WHEEL)/environment/bin/pip wheel --no-deps --no-build-isolation --wheel-dir dist .

docs: build $(VENV)/.docs
	sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir $(BUILD)/doctrees . build/site

test: cpp-tests $(VENV)/.test
	ctest --test-dir $(BUILD)/tests --output-on-failure
	$(BIN)/python -m pytest $(ARGS)

cpp-tests: build
	cmake -S tests/cpp -B $(BUILD)/tests -GNinja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
		-DCMAKE_PREFIX_PATH="$(PROJECT_PATH)"
	cmake --build $(BUILD)/tests

installs:
	PYTHON=$(PYTHON) tests/installs/run $(ARGS)

# Without the caching allocator, each tensor has bounds of its own.
sanitize: build $(VENV)/.test
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=torch_knn $(BIN)/python -m pytest -m sanitizer || exit; \
	done

# A second copy of the package. Python is not instrumented, so the runtimes must be loaded first.
sanitize-cpu: $(VENV)/.test
	TORCH_KNN_CUDA=OFF TORCH_KNN_BUILD_DIR=$(SANITIZED)/library \
		CXXFLAGS='-g1 -fsanitize=address,undefined -fno-sanitize-recover=all' \
		$(BIN)/python setup.py --quiet build --build-lib $(SANITIZED)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$(SANITIZED) \
		PYTHONSAFEPATH=1 $(BIN)/pytest --capture=sys --ignore tests/integration/test_examples.py $(ARGS)

benchmark: build $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ARGS)

sweep: build
	$(BIN)/python benchmarks/sweep.py $(ARGS)

lint: lint-python lint-cpp

lint-python: $(VENV)/.lint $(VENV)/.test
	ruff check .
	ruff format --check .
	mypy

# clang-tidy cannot parse CUDA 13, so it reads all but the .cu files. It takes each folder's hosts as
# one file, whose parts its analyser enters only under the name UnifiedSource.
lint-cpp: cpp-tests $(VENV)/.lint
	clang-format --dry-run --Werror $(CPP_SOURCES) cmake/*.cpp
	rm -rf $(LINT)
	cmake -S . -B $(LINT) -GNinja -DTORCH_KNN_CUDA=$(LINT_CUDA) -DTORCH_KNN_PYTHON=ON \
		-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
		-DPython_EXECUTABLE=$(BIN)/python -DCMAKE_PREFIX_PATH="$(PROJECT_PATH)"
	cd $(LINT)/CMakeFiles/torch_knn.dir/Unity && for file in unity_*; do mv $$file UnifiedSource_$$file; done
	sed -i 's,/unity_,/UnifiedSource_unity_,g' $(LINT)/compile_commands.json
	printf '%s\n' $(LINT)/CMakeFiles/torch_knn.dir/Unity/*.cxx \
		$(filter-out csrc/ops/% csrc/support/%,$(filter %.cpp,$(CPP_SOURCES))) | \
		xargs -P $$(env -u OMP_NUM_THREADS nproc) -I {} sh -c 'case {} in examples/*|tests/*) project=tests;; *) project=lint;; esac; \
		clang-tidy --quiet -p $(BUILD)/$$project {}'
	if nvcc=$$(command -v nvcc); then \
		clang-tidy --quiet cmake/*.cpp -- -isystem "$$(dirname "$$nvcc")/../include"; fi

format: $(VENV)/.lint
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP_SOURCES) cmake/*.cpp

clean:
	rm -rf build torch_knn/*.so torch_knn/include torch_knn/lib torch_knn/share

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing torch and compiling torch_knn. This takes a few minutes."
	$(PIP) '$(TORCH)' $(BUILD_TOOLS)
	$(PIP) --no-build-isolation --editable '.[examples]'
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: $(VENV)/.installed
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
