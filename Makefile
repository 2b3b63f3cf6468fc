PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo study test test-all test-oldest trainers gpu-report lint wheel

demo: $(VENV)/.installed
	$(BIN)/llmft demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: $(VENV)/.installed
	$(BIN)/pytest -q -n 2

# The lowest version that pyproject.toml admits of each dependency. That torch is a download of several GB.
# A newer pyarrow needs NumPy 2 without saying so.
OLDEST ?= runs/environments/oldest
test-oldest: $(VENV)/.installed
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install -q --python $(OLDEST) --resolution lowest-direct -e ".[recipes,slurm,test]" pytorch-lightning==2.5.5 pyarrow==17.0.0
	$(OLDEST)/bin/pytest -q -n 2 -m "not slow" $(ARGS)

# Killed, it goes on where it was.
study: $(VENV)/.installed
	for model in gpt2 llama mixtral; do $(BIN)/llmft campaign run recipes/campaigns/$$model.yaml --out runs/study/$$model || exit; done
	$(BIN)/python -m benchmarks.study runs/study/gpt2 runs/study/llama runs/study/mixtral --plot runs/study/outcomes.png

trainers: $(VENV)/.installed
	$(BIN)/python recipes/trainers/check.py $(ARGS)

# Installs nothing, since a GPU host may have no network. Without a .venv, it uses the host's own Python.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel beside its dependencies, away from the checkout, and runs the demo from there.
wheel: $(VENV)/.installed
	$(BIN)/python .ci/check_wheel.py

# torch goes first, so that no other package picks its version.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
