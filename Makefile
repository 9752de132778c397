PYTHON ?= python3
BIN := .venv/bin
DEMO := .venv-demo/bin

.PHONY: demo test ci-tests quick refusals lint conformance conformance-targets conformance-variants generated

# Its environment has no RL library, which is the point.
demo: .venv-demo/installed
	$(DEMO)/rebuild extract examples/sbx_td3.zip
	$(DEMO)/rebuild torchscript bundle/
	$(DEMO)/python examples/swing_up.py policy.torchscript.pt

PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -rs
test: .venv/installed
	$(PYTEST) -m "not ci_only"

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
CHECK = $(BIN)/python $(CASES)/check.py $(CASES) $(addprefix $(CASES)/../cases/,corrections brax orbax rsl_rl rl_games skrl frames onnx torchscript)
conformance:
	$(MAKE) -j2 conformance-targets conformance-variants

conformance-targets: .venv/installed
	$(CHECK) --targets numpy,torchscript,pytorch,pt2,onnx
	CFLAGS="-O2 -DREBUILD_PORTABLE" $(CHECK) --targets c

conformance-variants: .venv/installed
	$(CHECK) --targets c
	CC=clang $(CHECK) --targets c
	CFLAGS=-O2 $(CHECK) --targets c
	$(CHECK) --trust-code --targets torchscript,onnx,c

# The files that are made from the code. A test fails when one is out of date.
generated: .venv/installed
	$(BIN)/python -m tests.generated

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q -c constraints.txt --no-deps rl-games  # Its own pins clash with the others.
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install -q $$(grep '^torch==' constraints.txt) -e .
	touch $@
