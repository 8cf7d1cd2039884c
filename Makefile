PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := agent/backends/native
CPP_FILES := $(wildcard $(NATIVE)/src/*.h $(NATIVE)/src/*.cpp $(NATIVE)/src/sets/*.cpp)
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(CPP_FILES)
# A failed build does not fail the install, so it must not leave the old kernels in use.
INSTALL := rm -f $(NATIVE)/*.so && $(PIP) -e

.PHONY: run test test-long test-lowest lint docs sanitize bench bench-learn gpu-check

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
	$(LOWEST)/bin/python -m pytest -n 2 -m "not long" @.ci/lowest_tests.txt $(ARGS)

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
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Wshadow -Werror -fvisibility=hidden \
		$$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g') $(filter %.cpp,$(CPP_FILES))
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual, as a site in build/site.
docs: .venv/installed-dev
	$(BIN)/mkdocs build

# The kernels' tests under AddressSanitizer and UBSan, with every instruction set emulated.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/installed-dev
	rm -rf build/sanitize
	CXXFLAGS="-O1 -g1 -DGLUEQ_EMULATE -Wno-psabi $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(BIN)/python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib
	PYTHONPATH=$(CURDIR)/build/sanitize/lib ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -n 2 --capture=sys tests/agent/backends/test_native_kernels.py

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
	$(INSTALL) ".[window,video]"
	@touch $@

.venv/installed-%: $(INSTALL_INPUTS) | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@
