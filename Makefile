PYTHON ?= python3
VENV := .venv
QUICK_VENV := .venv-quick
BIN := $(VENV)/bin

# The tests start hundreds of Pythons, each of which would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick matrix demo benchmark format

test: $(VENV)/ready .minio
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 3 --dist worksteal
	$(BIN)/python tools/dev/matrix.py --short

quick: $(QUICK_VENV)/ready
	$(QUICK_VENV)/bin/pytest -q -n 2 -rfE --quick

matrix: $(VENV)/ready
	$(BIN)/python tools/dev/matrix.py

demo: $(VENV)/ready
	$(BIN)/python tools/scripts/demo.py

benchmark: $(VENV)/ready .minio
	$(BIN)/python tools/benchmark/run.py

format: $(VENV)/ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Where this fails, as it does without micromamba, what needs MinIO is skipped.
.minio:
	-micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge minio-server

$(VENV)/ready: EXTRA := test
$(QUICK_VENV)/ready: EXTRA := quick
$(VENV)/ready $(QUICK_VENV)/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python --editable ".[$(EXTRA)]"
	touch $@
