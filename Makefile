# Both `make demo` and `make test` do all their set-up. VENV=… names another virtual environment.
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test quick lint wheel install

install: $(VENV)/.quintain-installed

$(VENV)/.quintain-installed: pyproject.toml
	test -x $(BIN)/python || python$(file < .python-version) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

demo: install
	$(BIN)/quintain run jobs/starters/blackbox.yaml

test: install
	$(PYTEST)

quick: install
	$(PYTEST) -m "not (cluster or browser or slow)"

# mypy and import-linter need the installed shape, in which each folder is quintain.<folder>.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/site .
	MYPYPATH=build/site $(BIN)/mypy --strict -p quintain
	PYTHONPATH=build/site $(BIN)/lint-imports --no-cache

# The wheel, in an environment of its own outside this folder. It borrows the libraries, which take gigabytes.
wheel: install
	$(BIN)/python tests/installed.py --borrow
