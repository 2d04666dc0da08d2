# Each target builds what it needs in .venv. PYTHON=python3.12 picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start many Python processes, and without cached bytecode each compiles torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -rfEs
# The newest torch that the tests have passed on, and the tests of all that computes with torch.
NEWEST_TORCH ?= 2.16.0
RANGE_TESTS := $(addprefix tests/,chunking curlora gpu models planner recipes released trainers)

.PHONY: demo test test-slow test-range test-gpu test-rehearsal bench-gpu lint format install

demo: $(VENV)/.installed
	$(BIN)/python demo/run.py

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not (slow or real_model)' $(PYTEST_FLAGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m 'slow or real_model' $(PYTEST_FLAGS)

# Each end of the range gets an environment of its own under build/.
test-range: OLDEST = $(shell $(PYTHON) scripts/oldest_versions.py)
test-range:
	TORCH_VERSION=$(patsubst torch==%.*,%.0,$(filter torch==%,$(OLDEST))) \
		$(MAKE) test VENV=build/oldest PINS='$(OLDEST)' PYTEST_FLAGS='$(RANGE_TESTS) $(PYTEST_FLAGS)'
	TORCH_VERSION=$(NEWEST_TORCH) $(MAKE) test VENV=build/torch-$(NEWEST_TORCH) \
		PINS=torch==$(NEWEST_TORCH) PYTEST_FLAGS='$(RANGE_TESTS) $(PYTEST_FLAGS)'

test-gpu: $(VENV)/.installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")'
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -rs tests/gpu $(PYTEST_FLAGS)

# Two cards at once. Triton gets a folder of its own, so that the other tests go on running without it.
REHEARSE := HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/triton $(BIN)/python -m rehearsal
test-rehearsal: $(VENV)/.installed-dev $(VENV)/triton
	$(REHEARSE) 7.5 -q tests/gpu rehearsal/tests/test_card.py rehearsal/tests/test_kernels.py $(PYTEST_FLAGS) & old=$$!; \
	$(REHEARSE) 8.9 -q tests/gpu rehearsal/tests/test_small_cards.py $(PYTEST_FLAGS); new=$$?; \
	wait $$old && exit $$new

$(VENV)/triton: | $(VENV)/.created
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ triton==3.7.1

bench-gpu: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.speed.gpu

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
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]' $(PINS:%='%')
	touch $@ $(VENV)/.installed
