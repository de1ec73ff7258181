PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
PIP := bin/python -m pip install --quiet --no-compile
SITE := lib/python3.12/site-packages
OLD_JAX := jax==0.7.1 jaxlib==0.7.1 flax==0.12.0
CORE_TESTS := $(addprefix tests/,collators/test_causal_lm.py planning/test_planning.py schedule batches test_imports.py \
	tools/test_testing.py sharding/test_jax_*.py)
# The lowest transformers that pyproject.toml allows, which is the one that Tunix resolves to, and what it needs.
OLD_TRANSFORMERS := $(shell grep -E '^(transformers|tokenizers|huggingface-hub|safetensors|httpx|httpcore)==' \
	.ci/constraints-tunix.txt) kernels==0.12.3
TEXT_TESTS := $(addprefix tests/,text records encoders/test_text_*.py)
# That version's tokenizers have no option sanitize_control_tokens for this test to set.
NEWER_TEST := tests/text/test_tokenizers.py::test_a_tokenizer_that_escapes_control_tokens_is_not_silently_overruled
# Both trainers have cloud defaults, and MaxText ends any orphaned multiprocessing process that it can see.
OFFLINE := DECOUPLE_GCLOUD=TRUE TPU_SKIP_MDS_QUERY=1 HF_HUB_OFFLINE=1 JAX_PLATFORMS=cpu PYTHON=$(PYTHON) .ci/isolated

.PHONY: demo test test-cloud test-old-jax test-old-transformers test-trainers test-maxtext test-tunix test-post-training \
	test-install lint types bench bench-peers bench-maxtext

demo: .venv/.core
	$(BIN)/oneshape demo

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The real gcsfs against an emulator. It and google-auth call a metadata address by default. TESTS narrows the run.
test-cloud: .venv/.dev
	NO_GCE_CHECK=true GCSFS_NO_TELEMETRY=1 $(OFFLINE) $(BIN)/python -m pytest $(or $(TESTS),tests/cloud)

# torch_xla's Pallas kernels need this jax. It is laid over the environment, which spares a second copy of the rest.
test-old-jax: .venv/.dev .venv/old-jax
	PYTHONPATH=$(CURDIR)/.venv/old-jax $(BIN)/python -c "import jax; assert jax.__version__ == '0.7.1'"
	PYTHONPATH=$(CURDIR)/.venv/old-jax $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not xla" $(CORE_TESTS)

# The newer huggingface_hub beneath registers a pytest plugin that the older one lacks.
test-old-transformers: .venv/.dev .venv/old-transformers
	PYTHONPATH=$(CURDIR)/.venv/old-transformers $(BIN)/python -c "import transformers as t; assert t.__version__ == '5.12.1'"
	PYTHONPATH=$(CURDIR)/.venv/old-transformers $(BIN)/python -m pytest --numprocesses 2 --dist loadfile \
		-p no:huggingface_hub --deselect $(NEWER_TEST) $(TEXT_TESTS)

# The two need Python 3.12 and different versions of jax, so each has an environment of its own.
test-trainers:
	$(MAKE) --jobs 2 --output-sync test-maxtext test-tunix test-post-training

# MaxText's extra for these programs does not resolve, so they run with its packages behind those of Tunix.
test-post-training: .venv-tunix/.installed .venv-maxtext/.installed
	PYTHONPATH=$(subst $(SITE) ,$(SITE):,$(foreach each,$^,$(CURDIR)/$(dir $(each))$(SITE))) $(OFFLINE) \
		.venv-tunix/bin/python -m pytest --override-ini filterwarnings= -p no:huggingface_hub tests/trainers/test_post_training.py

test-maxtext test-tunix: test-%: .venv-%/.installed
	$(OFFLINE) .venv-$*/bin/python -m pytest --override-ini filterwarnings= tests/trainers/test_$*_*.py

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
	$(BIN)/python benchmarks/prefixes.py
	$(BIN)/python benchmarks/tiles.py $(firstword $(LENGTHS))
	$(BIN)/python benchmarks/media.py --workers
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/selection.py
	$(OFFLINE) $(BIN)/python benchmarks/requests_made.py

# The next two run with no network, so the tokenizer from which they generate text is fetched first.
fetch-gpt2 = HF_HUB_DISABLE_TELEMETRY=1 $(1)/bin/python -c "from huggingface_hub import hf_hub_download as get; \
	[get('openai-community/gpt2', name + '.json') for name in ('tokenizer', 'tokenizer_config', 'config')]"

# ARGS narrows the run.
bench-peers: .venv-peers/.installed .venv-levanter/.installed
	$(call fetch-gpt2,.venv-peers)
	PYTHONPATH=benchmarks $(OFFLINE) .venv-peers/bin/python -m peers --levanter-python .venv-levanter/bin/python $(ARGS)

# CORPUS names a JSON Lines file with a column `text`. Without it, text is generated.
bench-maxtext: .venv-maxtext/.installed
	$(call fetch-gpt2,.venv-maxtext)
	$(OFFLINE) .venv-maxtext/bin/python benchmarks/maxtext_input.py $(CORPUS)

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

.venv/old-transformers: .ci/constraints-tunix.txt | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ $(OLD_TRANSFORMERS)

.venv-maxtext/bin/python .venv-tunix/bin/python .venv-levanter/bin/python: .venv-%/bin/python:
	python=$$(.ci/find-python 3.12) && "$$python" -m venv .venv-$*

# Installing the pins without their dependencies leaves out libtpu, which is large and of no use on a CPU.
# Two editable installs must not write the checkout's egg-info at once.
.venv-maxtext/.installed: pyproject.toml .ci/constraints-maxtext.txt | .venv-maxtext/bin/python
	$(@D)/$(PIP) --no-deps --requirement .ci/constraints-maxtext.txt
	flock pyproject.toml $(@D)/$(PIP) --constraint .ci/constraints-maxtext.txt --editable .
	@touch $@

.venv-tunix/.installed: pyproject.toml .ci/constraints-tunix.txt | .venv-tunix/bin/python
	flock pyproject.toml $(@D)/$(PIP) --constraint .ci/constraints-tunix.txt --editable '.[tunix]' hypothesis pytest
	@touch $@

.venv-peers/bin/python:
	python=$$(.ci/find-python 3.11) && "$$python" -m venv .venv-peers

# torch is resolved apart, since what it needs depends on the build that pip finds. A CPU build will do.
.venv-peers/.installed: benchmarks/peers/requirements.txt | .venv-peers/bin/python
	$(@D)/$(PIP) --no-deps --requirement $<
	$(@D)/$(PIP) --constraint $< torch==2.13.0
	flock pyproject.toml $(@D)/$(PIP) --no-deps --editable .
	@touch $@

.venv-levanter/.installed: benchmarks/peers/requirements-levanter.txt | .venv-levanter/bin/python
	$(@D)/$(PIP) --no-deps --requirement $<
	@touch $@
