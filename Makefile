# Each target does all the set-up that it needs. `make test TORCH=torch==2.11.0` picks the torch.
TORCH ?= torch==2.13.0
TORCHES ?= 2.13.0 2.11.0 2.14.1 newest
PYTHON ?= python3
VENV ?= .venv
BUILD := build/dev
JOBS ?= $(shell nproc)

export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
TORCH_STAMP := $(VENV)/.torch-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)
CXX_FILES = $(shell find csrc tests/cpp tests/simulator -name '*.cpp' -o -name '*.h' -o -name '*.cu')

.PHONY: demo test bench soak gpu gpu-build gpu-test gpu-bench installs lint format build build-tests clean
.NOTPARALLEL:

demo: $(VENV)/.extra-demo build
	torchrun --standalone --nproc-per-node 2 examples/digits.py --compare

test: $(VENV)/.extra-test build-tests
	ctest --test-dir $(BUILD) --output-on-failure --timeout 300 -j $(JOBS)
	@# Without bytecode, each of thousands of ranks would compile what it imports.
	PYTHONDONTWRITEBYTECODE= pytest -n 4 --dist worksteal

bench: $(VENV)/.extra-demo $(VENV)/.extra-frameworks build
	torchrun --standalone --nproc-per-node 2 benchmarks/step_time.py
	torchrun --standalone --nproc-per-node 2 benchmarks/checks.py
	torchrun --standalone --nproc-per-node 2 benchmarks/all_reduce.py
	torchrun --standalone --nproc-per-node 2 benchmarks/functional.py
	torchrun --standalone --nproc-per-node 2 benchmarks/sharded_step.py
	torchrun --standalone --nproc-per-node 2 benchmarks/pipeline.py
	python benchmarks/allocator.py
	python benchmarks/memory.py
	python benchmarks/sharded_memory.py
	python benchmarks/scaling.py
	python benchmarks/faults.py
	instep run --elastic --nproc-per-node 2 benchmarks/run_step.py
	instep run --nproc-per-node 2 benchmarks/micro_batches.py
	python benchmarks/survival.py
	instep run --nproc-per-node 2 benchmarks/trainer_step.py
	torchrun --standalone --nproc-per-node 2 benchmarks/saving.py
	python benchmarks/assignment.py

soak: $(VENV)/.extra-test build-tests
	pytest -n 2 --dist worksteal --full-soak
	SWEEP_TRANSPORTS=1 pytest -n 2 --dist worksteal

gpu: gpu-build gpu-test gpu-bench

# These use the Python that is already there. SIMULATE=1 rehearses them without a GPU.
gpu-build gpu-test gpu-bench:
	PYTHON=$(PYTHON) tools/gpu.sh $(@:gpu-%=%)

installs: $(TORCH_STAMP)
	$(PIP) uv
	python tools/installs.py $(TORCHES)

lint: $(VENV)/.extra-lint build-tests
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	python tools/includes.py
	clang-format --dry-run --Werror $(CXX_FILES)
	python tools/tidy.py $(BUILD) $(JOBS)

format: $(VENV)/.extra-lint
	ruff format .
	ruff check --fix .
	clang-format -i $(CXX_FILES)

build: $(TORCH_STAMP)
	cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
	  -DCMAKE_MAKE_PROGRAM=$(abspath $(VENV))/bin/ninja -DINSTEP_TORCH= -DINSTEP_UNITY=OFF \
	  $(CMAKE_ARGS)
	cmake --build $(BUILD) --target _C -j $(JOBS)
	@ln -sf $(BUILD)/compile_commands.json .

build-tests: build
	cmake $(BUILD) -DINSTEP_TESTS=ON
	cmake --build $(BUILD) -j $(JOBS)

$(TORCH_STAMP):
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.torch-*
	$(PIP) '$(TORCH)' numpy 'setuptools>=77' 'cmake>=3.25' ninja
	touch $@

# An editable install shares the build folder, so pip finds nothing left to compile. Naming torch
# again keeps an extra's own requirements from replacing it.
$(VENV)/.extra-%: pyproject.toml $(TORCH_STAMP) | build
	$(PIP) --no-build-isolation --editable '.[$*]' '$(TORCH)'
	touch $@

clean:
	rm -rf build python/*.egg-info python/instep/*.so python/instep/_built_for.txt tests/simulator/*.so
	rm -f compile_commands.json $(VENV)/.extra-*
