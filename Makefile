# Each target installs what it needs on first use.

PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
PEERS_VENV ?= .venv-peers
# Flags for pytest, a benchmark or the sweep: make test ARGS="-k zero"
ARGS ?=
# Where `make bench` runs: make bench DEVICE=cuda RANKS=8
DEVICE ?= cpu
RANKS ?= 2

BIN := $(VENV)/bin
PACKAGES := compiler ir passes backends conf
GPU_DEVICE := $(if $(filter command line,$(origin DEVICE)),$(DEVICE),cuda)
MEMORY_BENCHES := bench-plan bench-nvme bench-context

.PHONY: demo test lint bench $(MEMORY_BENCHES) bench-convergence bench-checkpoint families test-acceptance test-cuda-dry test-gpu test-pretrained test-thorough

demo: $(VENV)/.installed
	$(BIN)/compile conf=demo out=build/demo
	rm -rf build/demo-run
	$(BIN)/shardwright run build/demo --run-dir build/demo-run

# pytest would recompile every dependency that offers a plugin, in each of its processes.
test: lint
	$(BIN)/pytest --disable-plugin-autoload -p xdist -n 2 --dist worksteal -m "not thorough" $(ARGS)

test-thorough: $(VENV)/.installed-dev
	$(BIN)/pytest --disable-plugin-autoload -p xdist -n 2 --dist worksteal -m thorough $(ARGS)

lint: $(VENV)/.installed-dev $(PACKAGES:%=build/typing/shardwright/%)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy --follow-imports=silent -p shardwright -p bench -p tools

bench: $(VENV)/.installed $(PEERS_VENV)/.installed-peers
	$(BIN)/python -m bench --device $(DEVICE) --ranks $(RANKS) --peers-python $(PEERS_VENV)/bin/python $(ARGS)

$(MEMORY_BENCHES): bench-%: $(VENV)/.installed
	$(BIN)/python -m bench.memory $* $(ARGS)

bench-convergence bench-checkpoint: bench-%: $(VENV)/.installed
	$(BIN)/python -m bench.$* $(ARGS)

families: $(VENV)/.installed-dev
	$(BIN)/python -m tools.families $(ARGS)

test-pretrained: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=0 $(BIN)/pytest tests/pretrained $(ARGS)

test-acceptance: $(VENV)/.installed-dev $(PEERS_VENV)/.installed-peers
	PEERS_PYTHON=$(abspath $(PEERS_VENV))/bin/python $(BIN)/pytest tests/acceptance $(ARGS)

test-cuda-dry: $(CUDA_VENV)/.installed-cuda
	$(CUDA_VENV)/bin/python -m pytest tests/cuda_dry $(ARGS)

# With PYTHON= on the command line it uses that environment as it is, and installs nothing.
ifeq ($(origin PYTHON),command line)
test-gpu:
	$(PYTHON) -m pytest tests/gpu -rs --device $(GPU_DEVICE) $(ARGS)
else
test-gpu:
	@test $(GPU_DEVICE) = cpu || nvidia-smi -L || \
		{ echo "error: nvidia-smi finds no GPU; to rehearse: make test-gpu DEVICE=cpu" >&2; exit 2; }
	$(MAKE) $(CUDA_VENV)/.installed-cuda
	$(CUDA_VENV)/bin/python -m pytest tests/gpu -rs --device $(GPU_DEVICE) $(ARGS)
endif

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $(VENV)/.installed $@

# The oldest torch that we support, so not the constraints' one. On Linux it is a CUDA build.
$(CUDA_VENV)/.installed-cuda: pyproject.toml | $(CUDA_VENV)/pyvenv.cfg
	$(CUDA_VENV)/bin/python -m pip install 'torch==2.11.*' pytest -e .
	touch $@

$(PEERS_VENV)/.installed-peers: bench/requirements.txt constraints.txt | $(PEERS_VENV)/pyvenv.cfg
	$(PEERS_VENV)/bin/python -m pip install -c constraints.txt -r $<
	touch $@

$(VENV)/pyvenv.cfg $(CUDA_VENV)/pyvenv.cfg $(PEERS_VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "error: $(PYTHON) is not Python 3.11 or newer; name one: make PYTHON=python3.12" >&2; exit 2; }
	$(PYTHON) -m venv $(@D)

# mypy cannot follow setuptools' mapping of the top-level folders into one namespace.
build/typing/shardwright/%:
	mkdir -p $(@D)
	ln -sfn ../../../$* $@
