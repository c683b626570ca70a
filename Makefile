PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# Compiling only the modules that get imported takes a fraction of the time, as long as Python may keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint

install: .venv/.base

demo: .venv/.base
	test -d runs/lattices || $(BIN)/nuvit simulate lattices --out runs/lattices
	$(BIN)/nuvit train runs/lattices --recipe training/lattices-demo.yaml --out runs/demo

test: .venv/.all
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[benchmarks,cryoem,dev,mri,onnx]'
	touch $@ .venv/.base
