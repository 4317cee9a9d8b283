# Each target makes the virtual environment, and compiles what changed. Pass options in ARGS:
#   make run ARGS="--text book.txt"      make test ARGS=--require-gpu
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
SOURCES := $(shell find csrc -type f)
BUILD_INPUTS := $(VENV)/torch $(SOURCES) setup.py pyproject.toml $(wildcard build_support/*.py)
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep GPU)
SHELL := bash
.SHELLFLAGS := -o pipefail -c

# With no GPU nothing will run, and one architecture compiles every kernel.
ifeq ($(HAS_GPU),)
export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

# pip shows a build's output only with --verbose, and then all of it. This keeps a line for each file.
install = $(BIN)/pip install --verbose --editable $(1) 2>&1 | tee $(VENV)/build.log \
  | grep --line-buffered -E '^ *(\[[0-9]+/[0-9]+\] )?(Compiling|Linking) |^(Installing collected|Successfully installed)' \
  || { tail -n 40 $(VENV)/build.log; echo "The build failed: $(VENV)/build.log has all its output."; exit 1; }

.PHONY: run test quick bench sanitize lint

run: $(VENV)/$(if $(HAS_GPU),built,importable)
	$(BIN)/python examples/char_lm.py $(ARGS)

test: $(VENV)/built
	$(BIN)/python -m pytest $(ARGS)

quick: $(VENV)/built
	$(BIN)/python -m pytest --require-gpu tests/kernels/test_instantiations.py::test_each_strategy_once $(ARGS)

bench: $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

sanitize: sanitize-memcheck sanitize-racecheck sanitize-initcheck sanitize-synccheck

# Without the caching allocator each tensor is an allocation of its own, whose bounds the sanitizer knows.
sanitize-%: $(VENV)/built
	PYTHONPATH=tests PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $* --error-exitcode 1 $(TOOL_FLAGS) \
	  $(BIN)/python -m support.paths $(PATH_FLAGS) $(ARGS)

# initcheck must see every kernel's writes; the other tools look only at ours.
sanitize-memcheck sanitize-racecheck sanitize-synccheck: TOOL_FLAGS += --kernel-name kns=paddle_ops
# cuda-bindings, which loads a scan's kernels, first asks the driver for functions that it lacks.
sanitize-memcheck: TOOL_FLAGS += --report-api-errors no
sanitize-synccheck: TOOL_FLAGS += --num-cuda-barriers 4096
# synccheck mixes up the mbarriers of a cluster of over eight blocks, if they share SMs.
sanitize-synccheck: PATH_FLAGS = --spread-clusters
# racecheck crashes at cuBLAS's Hopper kernels, and initcheck does not see what they write.
sanitize-racecheck sanitize-initcheck: PATH_FLAGS = --skip-gemms
# racecheck also reports false hazards where only some warps share a barrier: see docs/design.md.
sanitize-racecheck: PATH_FLAGS += --paths '^(?!.*mma_(grid|wide))'
sanitize-racecheck: TOOL_FLAGS += --kernel-name-exclude kns=mma_grid

lint: $(VENV)/torch
	$(BIN)/pip install --quiet 'ruff~=0.17.8' 'mypy~=2.5.0' 'clang-format~=23.1'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH) numpy
	touch $@

$(VENV)/importable: $(BUILD_INPUTS)
	@echo "No GPU is visible, so this skips the kernels. \`make test\` and \`pip install .\` compile them."
	@rm -f $(VENV)/built
	@PADDLE_OPS_SKIP_KERNELS=1 $(call install,.)
	@touch $@

$(VENV)/built: $(BUILD_INPUTS)
	@echo "Compiling the kernels, which takes a few minutes."
	@$(call install,'.[test]')
	@touch $@ $(VENV)/importable
