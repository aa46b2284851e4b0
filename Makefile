# Both `make demo` and `make test` do all their set-up. VENV=… names another virtual environment.
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint install

install: $(VENV)/.quintain-installed

$(VENV)/.quintain-installed: pyproject.toml
	test -x $(BIN)/python || python3 -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo/digits.py
	$(BIN)/quintain run examples/demo/campaign.yaml

test: install
	$(BIN)/pytest

# mypy and import-linter need the installed shape, in which each folder is quintain.<folder>.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/site .
	MYPYPATH=build/site $(BIN)/mypy --strict -p quintain
	PYTHONPATH=build/site $(BIN)/lint-imports --no-cache
