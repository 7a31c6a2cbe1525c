# Every target builds .venv first. PYTHON=/path/to/python uses that environment as it is instead.
DATA ?= toy
SPLIT ?= val
ROOT ?= .
RUNS ?= $(ROOT)/runs/toy/thumbnail

ifeq ($(origin PYTHON),command line)
ENVIRONMENT :=
JUPYTER :=
else
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
JUPYTER := .venv/installed-notebook
endif
BASE_PYTHON ?= python3
ifeq ($(origin TORCH),command line)
TORCH_BUILD := $(if $(ENVIRONMENT),torch,$(error TORCH installs into .venv. Leave out PYTHON, or install torch there yourself))
endif

# With src/ on the path, a cluster's own environment needs refgen's dependencies but not refgen.
RUN = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" "$(PYTHON)"
# The shell does not expand a quoted ~.
home = $(if $(filter ~/%,$(firstword $(1))),$(HOME)$(patsubst ~/%,/%,$(1)),$(1))
option = $(if $(2),$(1)="$(call home,$(2))")
# The tests' tensors are small, so two processes of one thread beat one process of two.
PYTEST = OMP_NUM_THREADS=1 $(RUN) -m pytest --numprocesses 2 --dist worksteal
OLDEST = .venv/bin/uv pip install --python .venv-oldest $(call option,--torch-backend,$(TORCH))
RECIPES := $(patsubst experiments/%.yaml,train-%,$(wildcard experiments/*.yaml))
TABLES := $(patsubst experiments/tables/%.yaml,reproduce-%,$(wildcard experiments/tables/*.yaml))
SWEEPS := $(patsubst experiments/sweeps/%.yaml,sweep-%,$(wildcard experiments/sweeps/*.yaml))
PHOTOS = $(call option,--images,$(IMAGES)) $(call option,--weights,$(WEIGHTS)) \
	$(if $(filter-out 0,$(SKIP_MISSING)),--skip-missing-images)
PLACEMENT = $(call option,--on,$(ON)) $(call option,--slurm,$(SLURM)) $(if $(filter-out 0,$(WAIT)),--wait)
# What reproduce and sweep have in common.
TRIALS = $(call option,--data.path,$(DATA)) $(call option,--data.backbone,$(BACKBONE)) $(PHOTOS) \
	$(call option,--root,$(ROOT)) $(call option,--out,$(OUT)) $(call option,--seed-args,$(SEED_ARGS)) $(PLACEMENT) \
	$(call option,--speaker.kind,$(SPEAKER)) $(call option,--parallel,$(PARALLEL))

.DEFAULT_GOAL := help
.PHONY: help install torch test test-system test-slow test-slurm test-oldest lint docs bench gpu-check shipped fetch doctor report notebook notebook-runs notebook-outputs $(RECIPES) $(TABLES) $(SWEEPS)

help:
	@echo "make train-mrt        prepare, extract, train MLE then MLE+MRT, and show both models' scores"
	@echo "make train-mle        the same for MLE alone; there is a train-NAME for each recipe in experiments/"
	@echo "    DATA=refcoco      or refcoco+ or refcocog, all downloaded; or annotations or a data set (default: toy)"
	@echo "    IMAGES=DIR        the photos; add SKIP_MISSING=1 if DIR holds only some"
	@echo "    SPEAKER=NAME      lstm (default), transformer, vlm, or FILE.Class"
	@echo "    BACKBONE=NAME     a timm or Hugging Face model, thumbnail, or labels, which needs no photos"
	@echo "    WEIGHTS=FILE      the backbone's weights, in place of a download"
	@echo "    ARGS='--seed 1'   settings for both models; strategy.* and optimizer.* for the last only"
	@echo "    SEED_ARGS='...'   settings for the MLE seed model only"
	@echo "    SPLIT=testA       the split to show (default: val)"
	@echo "    ROOT=DIR          where data/ and runs/ go (default: here)"
	@echo "    ON=slurm          queue the stages as slurm.yaml (or SLURM=FILE) says; WAIT=1 stays for the result"
	@echo "make fetch            download beforehand what DATA=, BACKBONE= and RECIPE= need (docs/how-to/cluster.md)"
	@echo "make doctor           check devices, Java, WordNet, W&B and the data in ROOT, and say how to fix each"
	@echo "make sweep-alpha-mrt  a sweep of experiments/sweeps/, with the same variables, into OUT=DIR"
	@echo "make reproduce-table3 a table or figure of experiments/tables/, likewise, over SEEDS=N random seeds"
	@echo "    PARALLEL=N        train N of their runs at once, here or in each Slurm job"
	@echo "make report           report.html, of the runs in RUNS=DIR"
	@echo "make notebook         train on the toy scenes and open the notebooks"
	@echo "make test             the quick tests"
	@echo "make test-system      the tests that train many runs, read real data or start other programs, such as Java"
	@echo "make test-slow        every row of the paper's tables, at the paper's sizes"
	@echo "make test-slurm       the tests against a Slurm of their own; they need root"
	@echo "make test-oldest      make test on Python 3.10 with every lower bound, in .venv-oldest"
	@echo "make lint             ruff, mypy and the import rules"
	@echo "make docs             the manual, as a site in build/site/"
	@echo "make bench            step and extraction speed (DATA=, PEER=, IMAGES=; see docs/speed.md)"
	@echo "make gpu-check        train-mrt on DATA=, other runs, the GPU tests and the benchmark, into one report (OUT=FILE)"
	@echo "make shipped          train the models that ship with refgen again, on DATA= and IMAGES=, into build/shipped/"
	@echo "make install          build .venv; PYTHON=PATH on any target uses that environment instead"
	@echo "    TORCH=auto        the build of torch: auto, cpu, or a CUDA such as cu126 (docs/how-to/cluster.md)"

install: $(ENVIRONMENT)

.venv/bin/pip:
	$(BASE_PYTHON) -m venv .venv

.venv/bin/uv: | .venv/bin/pip
	.venv/bin/python -m pip install uv

# uv knows where each build of torch is published, and for auto which one the driver can run.
torch: | .venv/bin/uv
	.venv/bin/uv pip install --python .venv --torch-backend $(TORCH) --reinstall torch torchvision

.venv/installed: setup.cfg pyproject.toml $(TORCH_BUILD) | .venv/bin/pip
	.venv/bin/python -m pip install --editable ".[dev,vlm]"
	touch $@

.venv/installed-notebook: .venv/installed
	.venv/bin/python -m pip install --editable ".[notebook]"
	touch $@

$(RECIPES): train-%: $(ENVIRONMENT)
	@$(RUN) -m refgen pipeline $* $(call option,--data,$(DATA)) $(call option,--root,$(ROOT)) \
		$(call option,--split,$(SPLIT)) $(call option,--backbone,$(BACKBONE)) $(PHOTOS) \
		$(call option,--seed-args,$(SEED_ARGS)) $(PLACEMENT) $(call option,--speaker.kind,$(SPEAKER)) $(ARGS)

$(TABLES): reproduce-%: $(ENVIRONMENT)
	@$(RUN) -m refgen reproduce $* $(TRIALS) $(call option,--seeds,$(SEEDS)) $(ARGS)

$(SWEEPS): sweep-%: $(ENVIRONMENT)
	@$(RUN) -m refgen sweep $* $(TRIALS) $(ARGS)

fetch: $(ENVIRONMENT)
	@$(RUN) -m refgen fetch $(or $(RECIPE),$(if $(SPEAKER),mle)) $(call option,--backbone,$(BACKBONE)) $(call option,--root,$(ROOT)) \
		$(call option,--data,$(filter-out toy,$(DATA))) $(call option,--images,$(IMAGES)) \
		$(call option,--speaker.kind,$(SPEAKER)) $(ARGS)

doctor: $(ENVIRONMENT)
	@$(RUN) -m refgen doctor $(call option,--root,$(ROOT)) $(ARGS)

report: $(ENVIRONMENT)
	@$(RUN) -m refgen report $(RUNS) --out="$(call home,$(or $(OUT),report.html))" \
		$(call option,--split,$(SPLIT)) $(call option,--images,$(IMAGES)) $(ARGS)

# The notebooks open on these runs.
notebook-runs: $(ENVIRONMENT)
	@$(RUN) -m refgen pipeline mrt
	@$(RUN) -m refgen sweep alpha-candidates --data.path toy --trainer.max_epochs 2

notebook: $(JUPYTER) notebook-runs
	$(RUN) -m jupyterlab notebooks

notebook-outputs: notebook-runs
	$(RUN) notebooks/refresh.py

test: $(ENVIRONMENT)
	$(PYTEST) -m "not slow and not system and not slurm" $(ARGS)

test-system: $(ENVIRONMENT)
	$(PYTEST) -m "system and not slow" $(ARGS)

test-slow: $(ENVIRONMENT)
	$(PYTEST) -m slow $(ARGS)

test-slurm: $(ENVIRONMENT)
	OMP_NUM_THREADS=1 $(RUN) -m pytest -m slurm $(ARGS)

test-oldest: | .venv/bin/uv
	.venv/bin/uv venv --clear --python 3.10 .venv-oldest
	$(OLDEST) --resolution lowest-direct --editable .
	$(OLDEST) --editable ".[dev]"
	$(MAKE) test PYTHON=.venv-oldest/bin/python
	$(OLDEST) --resolution lowest-direct --editable ".[vlm]"
	$(MAKE) test PYTHON=.venv-oldest/bin/python ARGS="tests/*/test_pretrained*.py tests/runs/test_export.py"

lint: $(ENVIRONMENT)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

docs: $(ENVIRONMENT)
	NO_MKDOCS_2_WARNING=1 $(RUN) -m mkdocs build --strict

bench: $(ENVIRONMENT)
	@$(RUN) -m benchmarks $(call option,--data,$(DATA)) $(call option,--root,$(ROOT)) \
		$(call option,--peer,$(PEER)) $(call option,--images,$(IMAGES)) $(ARGS)

gpu-check: $(ENVIRONMENT)
	@$(RUN) -m benchmarks.gpu_check $(call option,--data,$(DATA)) $(call option,--out,$(OUT)) $(ARGS)

# To ship the result, copy the folders speaker, listener and looks into src/refgen/shipped/.
SHIPPED := build/shipped
SHIPPED_DATA := --data.path $(SHIPPED)/data --data.backbone labels
shipped: $(ENVIRONMENT)
	$(if $(filter toy,$(DATA)),$(error Give RefCOCO, as DATA=refcoco.zip))
	$(if $(IMAGES),,$(error Give its photos, as IMAGES=DIR, with SKIP_MISSING=1 if DIR holds only some))
	$(RUN) -m refgen prepare "$(call home,$(DATA))" --out $(SHIPPED)/data
	$(RUN) -m refgen extract $(SHIPPED)/data --backbone labels
	$(RUN) -m refgen train scene-listener $(SHIPPED_DATA) --out $(SHIPPED)/runs/listener $(ARGS)
	$(RUN) -m refgen train transformer $(SHIPPED_DATA) --out $(SHIPPED)/runs/speaker $(ARGS)
	$(RUN) -m refgen prepare "$(call home,$(DATA))" $(PHOTOS) --out $(SHIPPED)/photos
	$(RUN) -m refgen.inference.looks $(SHIPPED)/photos $(SHIPPED)/looks
	for name in speaker listener; do \
		test -d $(SHIPPED)/$$name || { $(RUN) -m refgen export $(SHIPPED)/runs/$$name --out $(SHIPPED)/$$name && \
		cat src/refgen/shipped/credits.md >> $(SHIPPED)/$$name/README.md; } || exit 1; \
	done
