PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test lint format pins

setup: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c requirements.txt -e ".[train,dev]"
	touch $@

run: setup
	$(BIN)/dcn demo

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Pin what .venv holds. A build's local tag, such as +cpu, is left off so that any build will do.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9]*$$//' > requirements.txt
