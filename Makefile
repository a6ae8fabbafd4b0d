# Every target sets up its own environment. `make test TORCH=2.11.0` runs on another torch.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= $(if $(filter 2.13.0,$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Each worker keeps to its own files, whose tests share compilations, until it can take from the other's.
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-quick test-assumptions test-cuda gpu-report lint bench fuzz docs torch clean

demo: $(READY)
	$(BIN)/python scripts/demo.py

test: $(READY) build/transformers4 build/deepspeed
	$(BIN)/pip install -q -e ".[dev,recipes]"
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m "not slow"

test-assumptions: $(READY)
	$(PYTEST) -m assumption

test-cuda: $(READY)
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('test-cuda needs a GPU, and torch sees none.')"
	$(PYTEST)

# A machine with a GPU has its own torch, and may have no network. This builds beside it, and changes nothing.
gpu-report:
	if $(PYTHON) -c "import torch" 2>/dev/null; then \
	  $(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/site . && \
	  PYTHONPATH="$(CURDIR)/build/site" $(PYTHON) scripts/gpu_report.py $(ARGS); \
	else \
	  $(MAKE) $(READY) && $(BIN)/python scripts/gpu_report.py $(ARGS); \
	fi

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/python scripts/bench.py $(ARGS)
	$(BIN)/python scripts/figures.py
	$(BIN)/python scripts/bench_planner.py
	$(BIN)/python scripts/bench_eager.py
	$(BIN)/python scripts/bench_training.py peaks trainer ranks split cap cost
	$(BIN)/python scripts/bench_explain.py commands here
	$(BIN)/python scripts/record.py

docs: $(READY)
	$(BIN)/python scripts/reference.py
	$(BIN)/mkdocs build --strict

fuzz: $(READY)
	$(BIN)/python scripts/fuzz.py $(ARGS)

clean:
	rm -rf .venv .venv-* build dist *.egg-info ac_compile/planner/*.so

# The oldest Transformers that we support, and DeepSpeed, whose mere presence changes what Trainer imports.
build/transformers4: | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ "transformers==4.57.*" "huggingface_hub<1" "tokenizers==0.22.*"

build/deepspeed: | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ deepspeed
	$(BIN)/pip install -q --target $@ --upgrade einops hjson msgpack ninja py-cpuinfo pydantic

# It builds nothing in this folder, so CI can run it for several versions at once.
torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH)

$(READY): pyproject.toml $(wildcard ac_compile/planner/native/*)
	$(MAKE) torch
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
