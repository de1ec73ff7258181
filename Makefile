PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint types bench

demo: .venv/.core
	$(BIN)/oneshape demo

test: .venv/.dev
	$(BIN)/python -m pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' mapping of three folders to one package, so it reads a tree of links in that shape.
types: .venv/.dev
	@tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/oneshape" && \
	ln -s "$(CURDIR)"/pipeline/* "$(CURDIR)/collators" "$(CURDIR)/sharding" "$$tree/oneshape" && \
	MYPYPATH="$$tree" $(BIN)/mypy -p oneshape
