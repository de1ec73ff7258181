PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
OLD_JAX := jax==0.7.1 jaxlib==0.7.1 flax==0.12.0
CORE_TESTS := $(addprefix tests/,collators/test_causal_lm.py planning/test_planning.py run test_imports.py \
	tools/test_testing.py sharding/test_jax_*.py)

.PHONY: demo test test-old-jax test-install lint types bench

demo: .venv/.core
	$(BIN)/oneshape demo

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# torch_xla's Pallas kernels need this jax. It is laid over the environment, which spares a second copy of the rest.
test-old-jax: .venv/.dev .venv/old-jax
	PYTHONPATH=$(CURDIR)/.venv/old-jax $(BIN)/python -c "import jax; assert jax.__version__ == '0.7.1'"
	PYTHONPATH=$(CURDIR)/.venv/old-jax $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not xla" $(CORE_TESTS)

test-install:
	PYTHON=$(PYTHON) bash .ci/install-test

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' mapping of three folders to one package, so it reads a tree of links in that shape.
types: .venv/.dev
	@tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/oneshape" && \
	ln -s "$(CURDIR)"/pipeline/* "$(CURDIR)/collators" "$(CURDIR)/sharding" "$$tree/oneshape" && \
	MYPYPATH="$$tree" $(BIN)/mypy -p oneshape

# LENGTHS names CSV files with the header length,count. Without it, lengths are generated.
bench: .venv/.dev
	$(BIN)/python benchmarks/packing.py $(LENGTHS) $(if $(LENGTHS),--rows 384 512 2048)
	$(BIN)/python benchmarks/shuffle.py $(LENGTHS)
	$(BIN)/python benchmarks/multimodal.py
	$(BIN)/python benchmarks/filling.py $(LENGTHS)
	$(BIN)/python benchmarks/families.py $(LENGTHS)
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/scale.py

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('oneshape needs Python 3.11 or later: set PYTHON=...')"
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv with torch and the test tools: some 9 GB the first time."
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch .venv/.core $@

.venv/old-jax: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ $(OLD_JAX)
