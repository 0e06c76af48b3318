BIN := .venv/bin
UV := $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
INSTALLED := .venv/.installed

.PHONY: install demo test test-long lint bench bench-all lock

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/offramp demo

test: $(INSTALLED)
	$(BIN)/pytest -m "not long" --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-long: $(INSTALLED)
	$(BIN)/pytest -m long

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

bench-all: $(INSTALLED)
	$(BIN)/python -m benchmarks --all

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--output-file requirements.lock pyproject.toml

$(INSTALLED): requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python python3 .venv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements.lock --editable .
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv
