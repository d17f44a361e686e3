PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: test quick matrix demo benchmark format

test: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2
	$(BIN)/python tools/matrix.py --short

quick: $(VENV)/ready
	$(BIN)/pytest -q -n 2 -rfE --quick

matrix: $(VENV)/ready
	$(BIN)/python tools/matrix.py

demo: $(VENV)/ready
	$(BIN)/python tools/demo.py

benchmark: $(VENV)/ready
	$(BIN)/python tools/benchmark.py

format: $(VENV)/ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[test]"
	touch $@
