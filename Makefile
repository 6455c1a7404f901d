PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all bytecode lint docs bench wheel

demo: $(READY)
	$(BIN)/scrimp demo

test: bytecode
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow and not downloads'

test-all: bytecode
	$(BIN)/pytest -q -n 2 --dist worksteal -m ''

# Many tests start a process, which may be set to write none, and would then compile all again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q src

docs: $(READY)
	$(BIN)/python docs/write_flags.py
	$(BIN)/python docs/write_api.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is Multi30k's folder. FLAGS go to bench/compare.py.
bench: $(READY)
	$(if $(DATA),,$(error Name Multi30k's folder, as in: make bench DATA=~/multi30k))
	$(BIN)/pip install -q -c constraints.txt matplotlib
	$(BIN)/python bench/compare.py $(DATA) --docs docs $(FLAGS)

# It is built from a source archive, so that no earlier build gets in. The kernels must share
# torch's OpenMP runtime, so the wheel has none.
wheel: $(READY)
	$(BIN)/pip install -q -c constraints.txt auditwheel build patchelf
	rm -rf build/wheel
	SCRIMP_WHEEL=1 $(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" \
		auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

# torch goes in first, so that no other package's range picks its version.
$(READY): pyproject.toml constraints.txt setup.py $(wildcard src/scrimp/ops/compiled/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(shell grep '^torch==' constraints.txt)
	$(BIN)/pip install -q -c constraints.txt -e '.[demo,documents,export,hf,lightning,tensorboard,trl,dev]'
	touch $@
