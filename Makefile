PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Most tests wait more than they compute, so two cores are kept busy by four test processes.
JOBS ?= 4
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder --durations 10

.PHONY: demo test test-all test-exhaustive lint bench bench-emulated measure chaos

demo: $(VENV)/.base
	$(BIN)/localai-coordinator demo $(ARGS)

test: $(VENV)/.dev runtime
	$(PYTEST) -m "not full and not exhaustive" $(ARGS)

test-all: $(VENV)/.full runtime vulkan
	$(PYTEST) -m "$(if $(MARKERS),($(MARKERS)) and )not exhaustive" $(ARGS)

test-exhaustive: $(VENV)/.full runtime vulkan
	$(PYTEST) -m exhaustive $(ARGS)

lint: $(VENV)/.full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.base runtime
	$(BIN)/python -m benchmarks $(ARGS)

bench-emulated: $(VENV)/.base runtime
	$(BIN)/python -m benchmarks.emulated $(ARGS)

measure: $(VENV)/.full runtime
	$(BIN)/python -m benchmarks.measure $(ARGS)

chaos: $(VENV)/.base runtime
	$(BIN)/python -m benchmarks.chaos $(ARGS)

.PHONY: runtime vulkan
# Tests and benchmarks use a source build, which is the same on a machine with no access to the release archives.
runtime vulkan: export LOCALAI_RUNTIME_SOURCE := build
runtime: $(VENV)/.base
	@$(BIN)/localai-worker runtime >/dev/null

# The tests' GPU, on Mesa's software device. It is built here so that its progress shows, outside any test's time limit.
vulkan: runtime
	@CMAKE_ARGS="$$CMAKE_ARGS -DGGML_VULKAN=ON" GGML_VK_VISIBLE_DEVICES=0 $(BIN)/localai-worker runtime >/dev/null

$(VENV)/.base: pyproject.toml $(wildcard wheel_build/*.*)
	@sh scripts/check-prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Most of PyTorch is never imported, so it is not compiled to bytecode.
# py-libp2p brings stubs of an old trio, which would hide trio's own types from mypy.
$(VENV)/.full: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,full]"
	rm -rf $(VENV)/lib/*/site-packages/trio-stubs
	touch $@
