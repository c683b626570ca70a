PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# Compiling only the modules that get imported takes a fraction of the time, as long as Python may keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint browser oracles gpu-wheels gpu-check

install: .venv/.base

demo: .venv/.base
	test -d runs/lattices || $(BIN)/nuvit simulate lattices --out runs/lattices
	$(BIN)/nuvit train runs/lattices --out runs/demo

test: .venv/.all browser oracles
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rfEs --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The report's tests drive Chromium. Where it cannot be installed they skip, or fail if CI is "true".
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null \
	|| { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } \
	|| echo "Chromium is not installed, so the report cannot be tested in a browser. On Debian: sudo apt install chromium"

# Other people's programs, which write files for the tests and check our results. The tests skip or fail as above.
oracles: browser
	@command -v relion_reconstruct >/dev/null && command -v bart >/dev/null && command -v ismrmrd_recon_cartesian_2d >/dev/null \
	|| { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qq --no-install-recommends relion bart ismrmrd-tools >/dev/null; } \
	|| echo "Some tests need other programs. On Debian: sudo apt install --no-install-recommends relion bart ismrmrd-tools"

# For a GPU machine with no internet: fetch the wheels here, copy the checkout with .whl/, and run gpu-check there.
gpu-wheels: .venv/.all
	rm -rf .whl
	$(BIN)/python -m pip freeze --exclude-editable | $(BIN)/python -m pip download --quiet --no-deps --dest .whl \
		--requirement benchmarks/gpu_wheels.txt --constraint /dev/stdin --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2_28 2_27 2_17,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64
	du -sh .whl

# Uses .venv if there is one, and otherwise the machine's own Python with those wheels.
gpu-check:
	test -x $(BIN)/python || $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/site .whl/*.whl
	PYTHONPATH=.:build/site $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[benchmarks,cryoem,dev,diffraction,metrics,mri,onnx]'
	touch $@ .venv/.base
