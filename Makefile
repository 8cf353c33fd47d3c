PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-faults test-lower-bounds test-scale lint benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

demo: install
	$(BIN)/phmr demo

# Two at a time, since many tests wait for a server. Idle threads sleep, and leave the cores to the other.
test: install
	@$(BIN)/python -c 'import shutil, sys; shutil.which("ffmpeg") or sys.exit("Install ffmpeg first: apt install ffmpeg, or brew install ffmpeg")'
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

KILLS ?= 100
test-faults: install
	$(BIN)/pytest tests/faults --kills $(KILLS)

# A new environment with each direct dependency at its lower bound. The test tools are the latest ones.
LOWEST ?= $(CURDIR)/build/lowest
test-lower-bounds: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(PYTHON) $(LOWEST)
	$(BIN)/uv pip install --python $(LOWEST) --resolution lowest-direct --editable .
	$(BIN)/uv pip install --python $(LOWEST) pytest reportlab
	cd $(LOWEST) && bin/phmr demo
	$(LOWEST)/bin/pytest tests/corpus tests/importers tests/models tests/stages/test_scripts.py

# Needs SeaweedFS's `weed` on the PATH.
test-scale: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test,ray,s3]'
	$(BIN)/pytest -m scale

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright

# OpenVINO is the fastest peer. It would pull in an older NumPy, which it runs without, and its telemetry.
# transformers' Trainer needs accelerate.
benchmark: install
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps openvino accelerate
	$(BIN)/python -m benchmarks
