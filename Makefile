# uv finds or downloads the interpreter that .python-version names. If uv is not on PATH, any
# python3 with pip installs it into .tools.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.tools/bin/uv)
EXTRAS ?= review
BIN := .venv/bin
# Wheels only: a dependency with no wheel for this platform is an error, and is never compiled.
INSTALL := $(UV) pip install --quiet --python .venv --only-binary :all: --constraints constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo install test test-quick lint bench wheel pin

demo: .venv/.installed
	$(BIN)/millscan demo

install: .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --editable '.[$(EXTRAS)]'

test: .venv/.installed-dev
	$(PYTEST)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	for name in features review year extraction pipeline sizing long_run live; do $(BIN)/python -m tests.benchmarks.$$name || exit; done

wheel: .venv/pyvenv.cfg | $(UV)
	$(UV) build --quiet --wheel --python .venv

pin: | $(UV)
	$(UV) pip compile --quiet --upgrade --only-binary :all: --extra dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

.tools/bin/uv:
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
		--only-binary :all: --target .tools uv || { \
		echo "uv could not be installed with '$(PYTHON) -m pip'. Install pip (Debian: python3-pip)," \
			"or put uv on PATH (https://docs.astral.sh/uv/), and run make again." >&2; exit 1; }

# The short timeout reports a closed network within seconds.
.venv/pyvenv.cfg: .python-version | $(UV)
	@UV_HTTP_CONNECT_TIMEOUT=5 UV_HTTP_TIMEOUT=10 UV_HTTP_RETRIES=0 $(UV) venv --quiet --clear .venv || { \
		echo "millscan needs Python $$(cat .python-version), which was not found and could not be" \
			"downloaded. Put python$$(cat .python-version) on PATH, and run make again." >&2; exit 1; }

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --editable '.[review]'
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed
