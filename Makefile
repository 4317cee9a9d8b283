# Each target makes the virtual environment, and compiles what changed. Pass options in ARGS:
#   make run ARGS="--text book.txt"      make test ARGS=--require-gpu
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(shell find csrc -type f)

# With no GPU nothing will run, and one architecture compiles every kernel.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep GPU),)
export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

.PHONY: run test bench sanitize lint

run: $(VENV)/built
	$(BIN)/python examples/char_lm.py $(ARGS)

test: $(VENV)/built
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

sanitize: sanitize-memcheck sanitize-racecheck sanitize-initcheck sanitize-synccheck

# Without the caching allocator each tensor is an allocation of its own, whose bounds the sanitizer knows.
sanitize-%: $(VENV)/built
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $* --error-exitcode 1 $(TOOL_FLAGS) \
	  $(BIN)/python tests/paths.py $(PATH_FLAGS) $(ARGS)

# initcheck must see every kernel's writes; the other tools look only at ours.
sanitize-memcheck sanitize-racecheck sanitize-synccheck: TOOL_FLAGS += --kernel-name kns=paddle_ops
sanitize-synccheck: TOOL_FLAGS += --num-cuda-barriers 4096
# racecheck crashes at cuBLAS's Hopper kernels, and initcheck does not see what they write.
sanitize-racecheck sanitize-initcheck: PATH_FLAGS = --skip-gemms

lint: $(VENV)/torch
	$(BIN)/pip install --quiet 'ruff~=0.17.8' 'mypy~=2.5.0' 'clang-format~=23.1'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install 'torch>=2.11,<2.15' numpy
	touch $@

$(VENV)/built: $(VENV)/torch $(SOURCES) setup.py pyproject.toml
	@echo "Compiling the kernels, which takes a few minutes."
	$(BIN)/pip install --editable '.[test]'
	touch $@
