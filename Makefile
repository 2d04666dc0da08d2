# Each target builds what it needs in .venv. PYTHON=python3.12 picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start many Python processes, and without cached bytecode each compiles torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu bench-gpu lint format install

demo: $(VENV)/.installed
	$(BIN)/python demo/run.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

test-gpu: $(VENV)/.installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")'
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -rs tests/gpu $(PYTEST_FLAGS)

bench-gpu: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(VENV)/.installed

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	sh scripts/install_cpu_torch.sh $(BIN)/python
	touch $@

# Byte-compiling every dependency takes longer than the demo spends importing the few modules it needs.
$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.created
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
