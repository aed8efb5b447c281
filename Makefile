PYTHON ?= python3
VENV ?= .venv
BASE ?= main
JOBS ?= 2
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLDEST := $(VENV)/oldest
PEERS := $(VENV)/peers
# Each worker has one thread, and takes whole files so that their models are compiled once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not gpu" -n $(JOBS) --dist loadfile

.PHONY: demo test test-core test-changed test-oldest test-gpu lint census prove-fetcher bench bench-select bench-steer bench-harvest

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-core: $(READY)
	$(PYTEST) tests/core tests/models $(ARGS)

# pytest exits with 5 when all that was chosen needs a GPU.
test-changed:
	@tests=$$($(PYTHON) utils/tests_fetcher.py --base "$(BASE)") || exit; \
	if [ -z "$$tests" ]; then echo "No test can be affected by the changes since $(BASE)."; exit; fi; \
	$(MAKE) --silent $(READY) || exit; \
	echo "$$tests" > $(VENV)/changed-tests; \
	$(PYTEST) @$(VENV)/changed-tests $(ARGS) || [ $$? = 5 ]

test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) tests/core $(addprefix tests/models/,llama gpt2 mistral mixtral t5 bert) $(ARGS)

# Installs and downloads nothing: it uses the torch and Transformers that $(PYTHON) already has.
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'make test-gpu needs a CUDA device, and torch sees none.')"
	$(PYTHON) -m pytest tests/gpu $(ARGS)
	$(PYTHON) -m utils.benchmark --device cuda --workloads llama-1b llama-8b

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

census: $(READY)
	$(BIN)/python -m utils.census $(ARGS)

prove-fetcher: $(READY)
	$(BIN)/python -m utils.prove_fetcher $(ARGS)

bench: export LENS_PYTHONPATH := $(abspath $(OLDEST))
bench: $(PEERS)/.installed $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(PEERS)) $(BIN)/python -m utils.benchmark $(ARGS)

bench-select: $(READY)
	$(BIN)/python -m utils.benchmark_selection $(ARGS)

bench-harvest: $(READY)
	$(BIN)/python -m utils.benchmark_harvest $(ARGS)

bench-steer: $(PEERS)/.installed
	PYTHONPATH=$(abspath $(PEERS)) $(BIN)/python -m utils.benchmark_steering $(ARGS)

# torch goes first, so that no other package picks its version.
$(READY): setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@

# Laid over the development set, so that torch is not installed twice.
$(OLDEST)/.installed: $(READY) constraints-oldest.txt
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLDEST) -r constraints-oldest.txt
	touch $@

# The peers have a folder of their own, so that nothing else can come to depend on them.
$(PEERS)/.installed: $(READY) constraints-peers.txt
	rm -rf $(PEERS)
	$(BIN)/python -m pip install --quiet --no-deps --target $(PEERS) -r constraints-peers.txt
	touch $@
