# Every target sets up what it needs, in .venv or, with PyTorch, in .venv-oracle.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RECIPE ?=

BIN := .venv/bin
PACKAGES := cli api recipes runtime native formats system
DEMO := demo/$(notdir $(MODEL))-$(or $(RECIPE),mxfp6).gguf
ORACLES := .oracles
WINDOWS_PYTEST := $(BIN)/python -m tests.windows.wine -m pytest -p no:cacheprovider
C_FILES = $(shell find native tests -name '*.[ch]')
export PATH := $(PATH):$(CURDIR)/$(ORACLES)/tools/bin:$(CURDIR)/$(ORACLES)/ollama/bin

.PHONY: help install demo test test-isa test-oracle test-full test-gpu test-windows test-windows-short test-arm oracles emulators wine lint format clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

install: .venv/.has-mxtile ## Install the mxtile command into .venv/bin

demo: install ## Download SmolLM2-135M-Instruct, calibrate and quantize it, ask it a question and benchmark it
	mkdir -p demo
	$(BIN)/mxtile quantize $(MODEL) $(if $(RECIPE),--recipe $(RECIPE)) -o $(DEMO) --force
	$(BIN)/mxtile run $(DEMO) -p "What is the capital of France?" -n 64 --temp 0
	$(BIN)/mxtile bench $(DEMO) -r 3

test: .venv/.has-test ## The quick tests, which need no model and no PyTorch
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-isa: .venv/.has-test emulators ## Run the kernels that this CPU cannot in emulation, build for other systems, and run sanitizers
	$(BIN)/pytest --emulate -m 'not full' tests/native/test_products.py tests/native/test_ops.py \
	    tests/native/test_recurrence.py tests/native/test_kv_cache.py tests/native/test_sequences.py tests/native/test_stock_types.py \
	    tests/native/test_family_ops.py tests/native/test_sparse_attention.py tests/native/cpu tests/native/streaming/test_sanitizers.py $(ARGS)

test-oracle: .venv-oracle/.has-oracle oracles ## Compare with transformers, llama.cpp and ollama on downloaded models
	.venv-oracle/bin/pytest -m 'oracle and not full' $(ARGS)

test-full: .venv-oracle/.has-oracle oracles ## The quick and the oracle tests, those on the larger models included
	.venv-oracle/bin/pytest -m '(full or not foreign) and not other_system' $(ARGS)

test-gpu: .venv/.has-test ## Parity, sanitizers and a benchmark on a real NVIDIA or AMD GPU
	$(BIN)/python -m tests.native.gpu.hardware

test-windows: .venv/.has-test .venv/.has-systems wine ## Under Wine: the quick tests, and every command on real models
	$(WINDOWS_PYTEST) --numprocesses 2 --dist worksteal $(ARGS)
	$(BIN)/pytest -m other_system tests/windows

test-windows-short: .venv/.has-test .venv/.has-systems wine
	$(WINDOWS_PYTEST) tests/windows/test_process.py
	$(BIN)/pytest -m 'other_system and not full' tests/windows

test-arm: .venv/.has-test .venv/.has-systems emulators ## Every command in a Python for Arm Linux, under qemu
	$(BIN)/pytest -m other_system tests/arm $(ARGS)

lint: .venv/.has-lint | mxtile ## Check style, types for each system, and the workflow
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy --strict $(addprefix -p mxtile.,$(PACKAGES))
	for system in win32 darwin; do $(BIN)/mypy --strict --platform $$system --cache-dir .mypy_cache/$$system -p mxtile.system || exit; done
	if command -v actionlint >/dev/null; then actionlint; else echo 'The workflow is not checked: `make oracles` installs actionlint'; fi

format: .venv/.has-lint ## Format the Python and the C
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

clean: ## Remove the environments and all that was built
	rm -rf .venv .venv-oracle $(ORACLES) build demo dist mxtile.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	rm -f mxtile
	find . -name __pycache__ -prune -exec rm -rf {} +

# conda-forge's builds of the programs that tests compare with, each unless it is on PATH. ollama brings its own ggml, so
# it has a folder to itself. Of CUDA only the assembler and the header are needed.
CONDA = micromamba $$([ -d "$1/conda-meta" ] && echo install || echo create) --yes --quiet --channel conda-forge --prefix "$(CURDIR)/$1"
oracles:
	@if ! command -v micromamba >/dev/null; then echo "Without micromamba, the tests use the programs on PATH"; exit 0; fi; \
	set -e; \
	[ -n "$$MXTILE_LLAMA_CPP" ] || command -v llama-perplexity >/dev/null || $(call CONDA,$(ORACLES)/tools) 'llama.cpp>=9222=cpu*'; \
	for tool in zsh fish actionlint; do command -v $$tool >/dev/null || $(call CONDA,$(ORACLES)/tools) $$tool; done; \
	command -v ptxas >/dev/null || $(call CONDA,$(ORACLES)/tools) 'cuda-nvcc-tools>=13' cuda-cudart-dev; \
	[ -n "$$MXTILE_OLLAMA" ] || command -v ollama >/dev/null || $(call CONDA,$(ORACLES)/ollama) 'ollama>=0.24=cpu*'

APT = if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    apt-get update -qq && apt-get install -y -qq --no-install-recommends $1 >/dev/null; \
	else echo "Install these first, as Debian and Ubuntu name them: $1"; exit 1; fi
emulators:
	@command -v qemu-aarch64 >/dev/null && [ -d /usr/aarch64-linux-gnu/lib ] && [ -d /usr/include/simde ] || \
	$(call APT,qemu-user libc6-arm64-cross libsimde-dev)

wine:
	@[ -x /usr/lib/wine/wine64 ] || $(call APT,wine wine64)

# mypy cannot follow an editable install, so it finds the package through this link.
mxtile:
	ln -s . $@

.venv/bin/pip .venv-oracle/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

# pip leaves an editable package without bytecode, which slows every start where Python may not write it.
.venv/.has-mxtile: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

.venv/.has-test .venv/.has-lint .venv/.has-systems: .venv/.has-%: .venv/.has-mxtile
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

.venv-oracle/.has-oracle: pyproject.toml | .venv-oracle/bin/pip
	.venv-oracle/bin/pip install --quiet --disable-pip-version-check --editable '.[test,oracle]'
	touch $@
