PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
BUILD = $(BIN)/python setup.py --quiet build_ext --inplace
NATIVE = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# ninja cannot use the job server of `make -j`, and says so at every call.
unexport MAKEFLAGS

.PHONY: test pytest test-slow test-hosts test-oldest demo bench bench-trl bench-groups bench-scaling study lint format build clean
.PHONY: gpu-budget gpu-compile gpu-compile-triton gpu-compile-oldest gpu-compile-cuda

# One process for each core, with one thread each. Tests of threading set their own count.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test: lint pytest

pytest: build
	$(PYTEST)

test-slow: build
	$(PYTEST) -m slow

# Installs real trainers, each under .hosts/. To pick some: make test-hosts HOSTS="trl-0.11 verl"
test-hosts: build
	$(BIN)/python tests/hosts/run.py $(HOSTS)

# The oldest releases that pyproject.toml admits, and wandb. On Linux, PyPI's torch takes several GB:
# to spare that, let OLDEST name an environment that has a CPU build of it already.
OLDEST ?= .hosts/oldest
OLDEST_PINS = $(shell sed -nE 's/^ *"(torch|transformers|peft)>=([0-9.]+)",/\1==\2/p' pyproject.toml)
OLDEST_NEEDS = $(shell sed -nE '/^dependencies/,/^]/s/^ *("[^;]+"),/\1/p' pyproject.toml)

test-oldest: build
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet $(OLDEST_PINS) $(OLDEST_NEEDS) pytest tensorboard wandb
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest tests/model --ignore tests/model/test_real_models.py \
		tests/train/test_ppo.py tests/cli/test_recipe.py tests/cli/test_revision.py
# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
.PHONY: test-arm
test-arm: $(VENV)/.installed
	$(BIN)/python tests/arm/run.py

demo: $(VENV)/.installed
	$(BUILD)
	$(BIN)/fastppo demo

bench: build
	$(BIN)/pytest benchmarks/test_cases.py --benchmark-columns=median,iqr,rounds --benchmark-min-rounds=3

# For the group step: make bench-trl BENCH="--work group-step"
bench-trl: build
	$(BIN)/python benchmarks/compare_trl.py $(BENCH)

.PHONY: bench-checkable bench-defaults bench-skill bench-sweep
bench-defaults: build
	$(BIN)/python -m benchmarks.defaults $(BENCH)

bench-checkable: build
	$(BIN)/python -m benchmarks.checkable $(BENCH)

# make bench-skill BENCH="--seed 0"
bench-skill: build
	@$(BIN)/python -m benchmarks.skill $(BENCH)

bench-sweep: build
	$(BIN)/python benchmarks/sweep.py $(BENCH)

# make bench-dpo BENCH="--pairs FILE"
bench-dpo: build
	$(BIN)/python -m benchmarks.dpo $(BENCH)

bench-groups: build
	$(BIN)/python benchmarks/group_step.py

bench-scaling: build
	$(BIN)/python benchmarks/scaling.py

# To make the missing runs: make study STUDY="--prompts FILE --held-out FILE"
study: build
	$(BIN)/python -m benchmarks.study $(STUDY)

ARCHS ?= 75 80 89 90 100 120

gpu-budget: build
	$(BIN)/python tests/gpu/budget.py

gpu-compile: gpu-compile-triton gpu-compile-oldest gpu-compile-cuda

gpu-compile-triton: build
	$(BIN)/python tests/triton_kernels/compile_kernels.py $(ARCHS)

# The oldest Triton that we admit, which comes before the one in $(VENV) on the path.
OLDEST_TRITON := .hosts/triton-3.6

gpu-compile-oldest: build
	test -d $(OLDEST_TRITON)/triton || $(BIN)/pip install --quiet --no-deps --target $(OLDEST_TRITON) triton==3.6.0
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python tests/triton_kernels/compile_kernels.py --real-models $(ARCHS)

gpu-compile-cuda: $(VENV)/.installed
	$(BIN)/python tests/cuda/compile_all.py $(ARCHS)

# Installs nothing: without a .venv it runs on $(PYTHON), as on a machine with a card and no network.
# PARTS is any of the calls correctness, speed and candidates, or of their parts.
# The JSON goes to the folder OUT.
OUT ?= .
.PHONY: gpu-check
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu/check_card.py --out "$(OUT)" $(PARTS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: $(VENV)/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

# The tests take every build that this CPU can run or emulate, and the CUDA kernels without a card.
build: $(VENV)/.installed
	FASTPPO_BUILD=all $(BUILD)

# auditwheel gives it the oldest manylinux tag that this machine's compiler and glibc allow.
.PHONY: wheel test-wheel bench-dpo
wheel: $(VENV)/.installed
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf build/lib.* build/wheel dist
	FASTPPO_BUILD=release $(BIN)/python -m build --wheel --no-isolation --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test-wheel: wheel
	$(PYTHON) tests/installed_wheel.py dist/*.whl $(TORCH)

# Without build isolation, the install and `make build` share one set of object files.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) 'setuptools>=77' pybind11 ninja
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

clean:
	rm -rf build dist *.egg-info fastppo/*.so
