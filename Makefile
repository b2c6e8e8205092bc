# Every target needs only Python 3.15 and make: uv goes into .tools/ and builds .venv from uv.lock.
PYTHON ?= python3
UV := .tools/uv/bin/uv
UV_VERSION := 0.14.1
SYNC := $(UV) sync --quiet --frozen --inexact --compile-bytecode --python $(PYTHON)
BIN := .venv/bin

.PHONY: help demo test soak lint bench broker

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-7s %s\n", $$1, $$2}' Makefile

demo: .venv/.synced ## A live table of itemsets from a generated shop stream
	@$(BIN)/mfi demo $(ARGS)

test: .venv/.synced ## The tests; ARGS="-k window" passes options on
	@$(BIN)/python -c 'from mfi_worker.runtime.warmup import compile_kernels; compile_kernels()'
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

soak: .venv/.synced ## The long fault tests
	$(SYNC) --extra spark
	$(BIN)/pytest --soak -m soak $(ARGS)

lint: .venv/.synced ## Style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/.synced ## The benchmarks, beside their peers
	$(SYNC) --group bench --extra spark
	$(BIN)/python -m tests.benchmarks $(ARGS)

broker: .venv/.synced ## Apache Kafka on 127.0.0.1:9092 with fresh data; needs Java 25 and Maven
	@$(BIN)/python -m tests.support.broker $(ARGS)

.venv/.synced: pyproject.toml uv.lock | $(UV)
	@echo "Installing the dependencies into .venv" >&2
	@$(SYNC)
	@touch $@

# Debian ships Python without venv's pip, and other systems without a pip of their own.
$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or later is needed: make PYTHON=python3.15 ...")'
	@echo "Installing uv into .tools" >&2
	@if $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -m pip install --quiet --target .tools/uv uv==$(UV_VERSION); \
	else \
		$(PYTHON) -m venv .tools/uv && .tools/uv/bin/pip install --quiet uv==$(UV_VERSION); \
	fi
