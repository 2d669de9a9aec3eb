PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test wheel lint benchmark quality
.NOTPARALLEL:

demo: .venv/core.stamp
	$(BIN)/torchmc-train

# `wheel` comes first: in a fresh clone it then runs before any extra is installed.
test: wheel lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

wheel: .venv/core.stamp
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/python tests/check_wheel.py dist/*.whl

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark.stamp
	$(BIN)/python -m benchmarks.speed

quality: .venv/benchmark.stamp
	$(BIN)/python -m benchmarks.quality

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . build
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
