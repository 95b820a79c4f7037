PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each worker compiles kernels and holds its own torch, so more than a few gain little. A new worker would
# only run a hung test again.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup --max-worker-restart 0
# The oldest and the newest versions that are tested. Each is a folder in $(OTHERS), put before the pinned ones.
OTHERS ?= $(VENV)
OLDEST := triton-3.6.0 torch-2.11.0
NEWEST := triton-3.9.0 torch-2.14.1
with = PYTHONPATH=$(subst $() ,:,$(1:%=$(OTHERS)/%))
installed = $(1:%=$(OTHERS)/%/.installed)
# nnU-Net has an environment of its own, since it needs a later dynamic-network-architectures than the tests.
NNUNET := $(VENV)/nnunet

.PHONY: test demo demo-kernels demo-nnunet bench lint sweep exhaustive test-versions speed-rules others

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not sweep"

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/segment_brain.py

demo-kernels: $(VENV)/.installed-demo
	$(BIN)/python -m examples.compare_kernels

demo-nnunet: $(NNUNET)/.installed
	$(NNUNET)/bin/python -m examples.nnunet_brain

bench: $(VENV)/.installed-bench
	@mkdir -p build/bench
	$(BIN)/python -m pytest bench -q $(ARGS) --benchmark-json build/bench/benchmarks.json; \
		status=$$?; $(BIN)/python -m bench.report build/bench/benchmarks.json && exit $$status

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

sweep: $(VENV)/.installed-dev
	$(PYTEST) -m "sweep and not (speed_rules or exhaustive)"

exhaustive: $(VENV)/.installed-dev $(NNUNET)/.installed
	NNUNET_PYTHON=$(abspath $(NNUNET))/bin/python $(PYTEST) -m exhaustive

others: $(call installed,$(OLDEST) $(NEWEST))

test-versions: $(VENV)/.installed-dev others
	$(call with,$(OLDEST)) $(PYTEST) -m versions
	$(call with,$(NEWEST)) $(PYTEST) -m versions

speed-rules: $(VENV)/.installed-dev $(call installed,$(filter triton-%,$(OLDEST) $(NEWEST)))
	$(PYTEST) -m speed_rules
	$(call with,$(filter triton-%,$(OLDEST))) $(PYTEST) -m speed_rules
	$(call with,$(filter triton-%,$(NEWEST))) $(PYTEST) -m speed_rules

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Byte-compiling all of torch is slow, so Python caches only the modules that get imported.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing voxkern[$*] into $(VENV)"
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(NNUNET)/.installed: pyproject.toml constraints.txt
	@echo "Installing nnU-Net and voxkern[demo] into $(@D)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt nnunetv2 --editable ".[demo]"
	@touch $@

# torch's builds on PyPI bring about 5 GB of CUDA libraries, without which they cannot be imported.
$(OTHERS)/%/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) $(subst -,==,$*)
	@touch $@
