PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt

.PHONY: run test test-long test-lowest lint docs bench bench-learn gpu-check

# `make run ARGS="--rom breakout"` gives other flags. Without any, it learns Pong with settings
# tuned for it.
run: .venv/installed
	$(BIN)/python launcher.py $(or $(ARGS),--config examples/pong.toml)

test: .venv/installed-dev
	@# Three workers for two cores, since tests wait for processes.
	@# Hundreds of processes import glueq, and Python may have been told to cache nothing.
	@$(BIN)/python -m compileall -q agent environment experiment src
	$(BIN)/python -m pytest -n 3 -m "not long" $(ARGS)

test-long: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m long $(ARGS)

# Quick tests that use every dependency, on the lowest versions that pyproject.toml allows. They go
# into an environment that lies over .venv, which provides torch and whatever is low enough already.
LOWEST := build/lowest
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
test-lowest: $(LOWEST)/installed
	@# A package in .venv may declare a plugin that its lowest version lacks.
	$(LOWEST)/bin/python -m pytest --disable-plugin-autoload -p xdist -p timeout \
		-n 2 -m "not long" @.ci/lowest_tests.txt $(ARGS)

$(LOWEST)/installed: .venv/installed-dev .ci/lowest_versions.py
	$(BIN)/python -m venv --clear --without-pip $(LOWEST)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(LOWEST)/bin/python $(SITE_PACKAGES))/below.pth"
	$(BIN)/python .ci/lowest_versions.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --only-binary :all: \
		--no-warn-conflicts -c constraints.txt -r $(LOWEST)/pins.txt
	@touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual, as a site in build/site.
docs: .venv/installed-dev
	$(BIN)/mkdocs build

bench: .venv/installed-bench
	$(BIN)/python benchmarks/throughput.py $(ARGS)

bench-learn: .venv/installed-bench
	$(BIN)/python benchmarks/time_to_score.py $(or $(ARGS),--config examples/pong.toml)

# With the Python and torch that are there: it installs nothing, and says what is missing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/python
	@echo "Installing glueq into .venv"
	$(PIP) -e ".[window,video]"
	@touch $@

.venv/installed-%: $(INSTALL_INPUTS) | $(BIN)/python
	$(PIP) -e ".[$*]"
	@touch $@
