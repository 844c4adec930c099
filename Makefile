PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# With bytecode, the processes that tests start need not compile Tandem again, even under PYTHONDONTWRITEBYTECODE.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal
WHEELS := build/gpu-wheels
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
GPU_PLATFORMS := $(addsuffix _$(GPU_MACHINE),_2_28 _2_17 2014 2010)

.PHONY: train test test-slow test-engines test-lowest test-slurm gpu-check gpu-wheels lint setup docs

train: .venv/.installed  ## run the quickstart, or go on with it
	$(BIN)/tandem train recipes/quickstart.toml

test: setup
	$(PYTEST) -m "not slow"

test-slow: setup  ## ranks, servers, kills and resumes, the browser, the how-tos, and whole models on the GPU kernels
	$(PYTEST) -m slow

test-engines: setup  ## installs vLLM and SGLang in .engines, and trains with each
	tests/engines/install.sh .engines
	PYTHONDONTWRITEBYTECODE= TANDEM_ENGINES=.engines $(BIN)/pytest tests/engines

test-lowest:  ## installs the lowest versions that pyproject.toml allows in .lowest (7 GB), and trains with them
	$(PYTHON) -m venv --clear .lowest
	sed -n -E '/^dev = /q; s/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .lowest/constraints.txt
	.lowest/bin/python -m pip install --quiet uv
	.lowest/bin/uv pip install --quiet --python .lowest --constraint .lowest/constraints.txt \
		--editable '.[tensorboard,wandb]' pytest hypothesis
	PYTHONDONTWRITEBYTECODE= TANDEM_TEST_LOWEST=1 NUMBA_CACHE_DIR=$(CURDIR)/.lowest/numba \
		.lowest/bin/pytest tests/test_lowest_versions.py

test-slurm: setup  ## needs root, and Debian's slurm-wlm, munge and iproute2
	TANDEM_TEST_SLURM=1 $(BIN)/pytest --quiet tests/launch/test_real_slurm.py tests/launch/test_slurm_gpus.py

gpu-check:  ## one PART of docs/gpu.md; without a .venv it takes the machine's own PyTorch, and the gpu-wheels
	PYTHONPATH=$(CURDIR)/src$(if $(wildcard $(BIN)/python),,:$(CURDIR)/$(WHEELS))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(PART)

gpu-wheels:  ## what an image with PyTorch and transformers often lacks, to take to a machine without a network
	rm -rf $(WHEELS)
	$(PYTHON) -m pip install --quiet --target $(WHEELS) --constraint constraints.txt --no-deps --no-compile \
		--only-binary :all: --python-version $(GPU_PYTHON) $(addprefix --platform manylinux,$(GPU_PLATFORMS)) \
		pydantic pydantic-core annotated-types typing-inspection typing-extensions tomli-w ruamel.yaml tenacity psutil \
		httpx httpcore starlette uvicorn accelerate peft trl datasets dill multiprocess xxhash

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy src

setup: .venv/.installed-dev

docs: setup  ## rewrite the config reference from the schema
	$(BIN)/python docs/write_config_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed
