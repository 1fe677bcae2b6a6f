# Every target sets up what it needs, in .venv or, with PyTorch, in .venv-oracle.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RECIPE ?= mxfp6

BIN := .venv/bin
PACKAGES := cli api recipes runtime native formats
DEMO := demo/$(notdir $(MODEL))-$(RECIPE).gguf
LLAMA_CPP := .llama.cpp
C_FILES = $(shell find native tests -name '*.[ch]')
ORACLE_PYTEST := PATH="$$PATH:$(CURDIR)/$(LLAMA_CPP)/bin" .venv-oracle/bin/pytest

.PHONY: help install demo test test-isa test-oracle test-full llama-cpp emulators lint format clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

install: .venv/.has-mxtile ## Install the mxtile command into .venv/bin

demo: install ## Download SmolLM2-135M-Instruct, calibrate and quantize it, ask it a question and benchmark it
	mkdir -p demo
	$(BIN)/mxtile quantize $(MODEL) --recipe $(RECIPE) --calibration self --calibration-tokens 1024 -o $(DEMO) --force
	$(BIN)/mxtile run $(DEMO) -p "What is the capital of France?" -n 64 --temp 0
	$(BIN)/mxtile bench $(DEMO) -r 3

test: .venv/.has-test ## The quick tests, which need no model and no PyTorch
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-isa: .venv/.has-test emulators ## Run the kernels that this CPU cannot in emulation, build for other systems, and run sanitizers
	$(BIN)/pytest --emulate -m 'not full' tests/native/test_products.py tests/native/test_ops.py \
	    tests/native/test_recurrence.py tests/native/cpu tests/native/streaming/test_sanitizers.py $(ARGS)

test-oracle: .venv-oracle/.has-oracle llama-cpp ## Compare with transformers and llama.cpp on downloaded models
	$(ORACLE_PYTEST) -m 'oracle and not full' $(ARGS)

test-full: .venv-oracle/.has-oracle llama-cpp ## The quick and the oracle tests, those on the larger models included
	$(ORACLE_PYTEST) -m 'full or not foreign' $(ARGS)

test-gpu: .venv/.has-test ## Parity, sanitizers and a benchmark on a real NVIDIA or AMD GPU
	$(BIN)/python -m tests.native.gpu.hardware

lint: .venv/.has-lint | mxtile ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy --strict $(addprefix -p mxtile.,$(PACKAGES))

format: .venv/.has-lint ## Format the Python and the C
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

clean: ## Remove the environments and all that was built
	rm -rf .venv .venv-oracle $(LLAMA_CPP) build demo dist mxtile.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	rm -f mxtile
	find . -name __pycache__ -prune -exec rm -rf {} +

# conda-forge's build, unless MXTILE_LLAMA_CPP names a folder of llama.cpp's programs or they are on PATH.
llama-cpp:
	@if [ -n "$$MXTILE_LLAMA_CPP" ] || PATH="$$PATH:$(LLAMA_CPP)/bin" command -v llama-perplexity >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
	    micromamba create --yes --quiet --prefix "$(CURDIR)/$(LLAMA_CPP)" --channel conda-forge 'llama.cpp>=9222=cpu*'; \
	else echo "Neither llama.cpp nor micromamba is installed, so the tests that need llama.cpp will be skipped"; fi

EMULATORS := qemu-user libc6-arm64-cross libsimde-dev
emulators:
	@if command -v qemu-aarch64 >/dev/null && [ -d /usr/aarch64-linux-gnu/lib ] && [ -d /usr/include/simde ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    apt-get update -qq && apt-get install -y -qq --no-install-recommends $(EMULATORS) >/dev/null; \
	else echo "Install these first, as Debian and Ubuntu name them: $(EMULATORS)"; exit 1; fi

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

.venv/.has-test .venv/.has-lint: .venv/.has-%: .venv/.has-mxtile
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

.venv-oracle/.has-oracle: pyproject.toml | .venv-oracle/bin/pip
	.venv-oracle/bin/pip install --quiet --disable-pip-version-check --editable '.[test,oracle]'
	touch $@
