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

.PHONY: run test bench lint

run: $(VENV)/built
	$(BIN)/python examples/char_lm.py $(ARGS)

test: $(VENV)/built
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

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
