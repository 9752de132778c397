PYTHON ?= python3
BIN := .venv/bin
DEMO := .venv-demo/bin

.PHONY: demo test test-newest ci-tests quick refusals lint conformance conformance-targets conformance-variants generated

# Its environment has no RL library and no torch, which is the point. It needs a C and a C++ compiler.
demo: .venv-demo/installed
	$(DEMO)/rebuild extract examples/sbx_td3.zip
	$(DEMO)/rebuild torchscript bundle/
	$(DEMO)/rebuild c bundle/
	mkdir -p build
	$(CC) -O2 -c policy_c/policy.c -o build/policy.o
	$(CXX) -O2 -std=c++17 -Ipolicy_c examples/pendulum/with_c.cpp build/policy.o -o build/pendulum_demo
	build/pendulum_demo --show

PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -rs
test: .venv/installed
	$(PYTEST) -m "not ci_only"

test-newest:
	PYTHON=$(PYTHON) .ci/newest

ci-tests: .venv/installed
	$(PYTEST) -m ci_only

quick: .venv/installed
	$(PYTEST) -m "not slow and not ci_only"

refusals: .venv/installed
	$(PYTEST) -m "not ci_only" --cov=rebuild/readers --cov-report=
	$(BIN)/python -m tests.refusals

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror rebuild/writers/c/kernels/*
	$(BIN)/mypy
	$(BIN)/lint-imports

# Recorded cases of the real libraries, which are kept outside this repository.
CASES ?= ../shared/conformance
FOLDERS = $(CASES) $(addprefix $(CASES)/../cases/,corrections brax orbax rsl_rl rl_games skrl frames onnx torchscript settings own_code keras census controllers)
CHECK = $(BIN)/python $(CASES)/check.py
# Every third case, from the first, second or third on.
third = $$(find $(FOLDERS) -name case.json | sort | awk 'NR % 3 == $(1) % 3' | xargs dirname)
conformance:
	$(MAKE) -j2 conformance-targets conformance-variants

conformance-targets: .venv/installed
	$(CHECK) $(FOLDERS) --targets numpy,torchscript,pytorch,pt2,onnx
	$(BIN)/python -m tests.conformance $(CASES)/check.py $(FOLDERS) --targets compiled

# The cases in own_code pass --source, which excludes --trust-code.
conformance-variants: .venv/installed
	$(CHECK) $(FOLDERS) --targets c
	CC=clang $(CHECK) $(call third,1) --targets c
	CFLAGS=-O2 $(CHECK) $(call third,2) --targets c
	CC=clang $(BIN)/python -m tests.conformance $(CASES)/check.py $(call third,2) --targets batch
	CFLAGS="-O2 -DREBUILD_PORTABLE" $(CHECK) $(call third,3) --targets c
	$(CHECK) $(filter-out %/own_code,$(FOLDERS)) --trust-code --targets torchscript,onnx,c

# The files that are made from the code. A test fails when one is out of date.
generated: .venv/installed
	$(BIN)/python -m tests.generated

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q -c constraints.txt --no-deps rl-games  # Its own pins clash with the others.
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install -q -e .
	touch $@
