# Every target sets up what it needs, in .venv or, with PyTorch, in .venv-oracle.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RECIPE ?= mxfp6

BIN := .venv/bin
PACKAGES := cli recipes runtime native formats
DEMO := demo/$(notdir $(MODEL))-$(RECIPE).gguf
C_FILES = $(shell find native tests -name '*.[ch]')

.PHONY: help install demo test test-oracle test-full lint format clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

install: .venv/.has-mxtile ## Install the mxtile command into .venv/bin

demo: install ## Download SmolLM2-135M-Instruct, quantize it, ask it a question and benchmark it
	mkdir -p demo
	$(BIN)/mxtile quantize $(MODEL) --recipe $(RECIPE) -o $(DEMO) --force
	$(BIN)/mxtile run $(DEMO) -p "What is the capital of France?" -n 64 --temp 0
	$(BIN)/mxtile bench $(DEMO) -r 3

test: .venv/.has-test ## The quick tests, which need no model and no PyTorch
	$(BIN)/pytest $(ARGS)

test-oracle: .venv-oracle/.has-oracle ## Compare with transformers on downloaded models
	.venv-oracle/bin/pytest -m 'oracle and not full' $(ARGS)

test-full: .venv-oracle/.has-oracle ## Every test, those on the larger models included
	.venv-oracle/bin/pytest -m '' $(ARGS)

lint: .venv/.has-lint | mxtile ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy --strict $(addprefix -p mxtile.,$(PACKAGES))

format: .venv/.has-lint ## Format the Python and the C
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

clean: ## Remove the environments and all that was built
	rm -rf .venv .venv-oracle build demo dist mxtile.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	rm -f mxtile
	find . -name __pycache__ -prune -exec rm -rf {} +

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
