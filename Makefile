# Any target builds .venv/ on first use. Python comes from the path, or else from a conda.
PYTHON ?= python$(shell cat .python-version)
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

OUT ?= out
MODEL ?= dmrsn
RUN ?= $(OUT)/$(MODEL)$(addprefix -,$(RECIPE))$(addprefix -seed,$(SEED))
TRAIN_FLAGS = --model $(MODEL) $(addprefix --recipe ,$(RECIPE)) $(addprefix --seed ,$(SEED)) \
	$(addprefix --epochs ,$(EPOCHS)) $(foreach setting,$(SET),--set '$(setting)')
TEST_WORKERS ?= 2

.PHONY: install demo test lint kills installs benchmark results all

install: $(READY)

$(BIN)/python:
	@if command -v $(PYTHON) >/dev/null; then $(PYTHON) -m venv $(VENV); \
	elif [ -n "$(CONDA)" ]; then $(CONDA) env create --yes --prefix $(abspath $(VENV)) --file environment.yml; \
	else echo "Neither $(PYTHON) nor a conda is on the path. Install one, or pass PYTHON=/path/to/python."; exit 2; fi

$(READY): pyproject.toml $(wildcard tools/detectron2/*.py tools/detectron2/*.toml) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]' ./tools/detectron2
	touch $@

demo: $(READY)
	$(BIN)/itm demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kills: $(READY)
	ITM_KILLS=20 $(BIN)/python -m pytest tests/pipeline/test_interruptions.py

installs:
	.ci/installs $(TORCH)

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(if $(DEVICE),--device $(DEVICE)) $(ONLY)

results: $(READY)
	@test -n "$(FLICKR8K)" -a -n "$(UCM)" || { echo "Usage: make results FLICKR8K=directory UCM=directory"; exit 2; }
	for size in scenes small full; do \
		$(BIN)/python -m benchmarks.claims "$(OUT)/claims" $$size --flickr8k "$(FLICKR8K)" || exit; \
	done
	$(BIN)/python -m benchmarks.accuracy "$(FLICKR8K)" "$(UCM)" "$(OUT)/results"

all: $(READY)
	@test -n "$(IMAGES)" -a -n "$(CAPTIONS)" || { echo "Usage: make all IMAGES=directory CAPTIONS=file"; exit 2; }
	$(BIN)/itm extract-images "$(IMAGES)" --out "$(OUT)/store" --manifest "$(CAPTIONS)" $(addprefix --detector ,$(DETECTOR))
	$(BIN)/itm extract-text "$(CAPTIONS)" --out "$(OUT)/store" $(addprefix --split ,$(SPLITS))
	$(BIN)/itm train "$(OUT)/store" --out "$(RUN)" --keep-existing $(TRAIN_FLAGS)
	$(BIN)/itm evaluate "$(RUN)"
