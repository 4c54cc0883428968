# Extra overrides go in ARGS: make quickstart ARGS="run.steps=5"
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.installed
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-gpu quickstart smoke test lint lock check-image check-kernels check-slurm check-full-size check-families check-distillation check-coverage

install: $(READY)

# Adds to .venv what the image has for GPUs. It needs the CUDA 13 toolkit, but no GPU.
install-gpu: $(READY)
	. $(BIN)/activate && sh docker/install_gpu.sh $(UV) pip install --python .venv
	. $(BIN)/activate && python -m flashinfer download-kernels
	$(BIN)/python docker/check_imports.py

quickstart smoke: $(READY)
	$(BIN)/python -m postrain.run +experiment=$@ $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The slow checks, which `make test` leaves out. None needs a GPU.
SLOW := $(BIN)/python -m pytest -s

check-image: $(READY)
	$(SLOW) tests/slow/test_image.py $(ARGS)

check-kernels: $(READY)
	$(SLOW) tests/slow/test_compile.py $(ARGS)

check-slurm: $(READY)
	$(SLOW) tests/slow/test_slurm.py $(ARGS)

check-full-size: $(READY)
	$(SLOW) tests/slow/test_full_size.py $(ARGS)

check-families: $(READY)
	$(SLOW) tests/slow/test_families.py $(ARGS)

check-distillation: $(READY)
	$(SLOW) tests/slow/test_distillation.py $(ARGS)

check-coverage: $(READY)
	rm -f .venv/lines
	POSTRAIN_TEST_LINES=$(CURDIR)/.venv/lines PYTHONPATH=$(CURDIR)/tests/support/tracing $(MAKE) test
	$(BIN)/python -m tests.support.tracing.unexecuted .venv/lines

COMPILE := $(UV) pip compile pyproject.toml --python-version 3.12 --python-platform x86_64-manylinux_2_35 \
	--no-header --no-annotate --quiet

lock: $(UV)
	$(COMPILE) --extra test --output-file requirements.lock
	$(COMPILE) --extra gpu --extra kuberay --constraints requirements.lock --output-file requirements-gpu.lock

# uv finds or fetches Python 3.12, whichever Python runs pip.
$(UV):
	python3 -m pip install --quiet --target .tools uv==0.13.15

# The imports compile the bytecode that is used, a quarter of what is installed, so that actors start quickly.
TRAINER_IMPORTS := postrain.run, postrain.session, postrain.trainer.trainer, postrain.nvfp4.cpu, reasoning_gym
SAMPLER_IMPORTS := vllm.entrypoints.llm, vllm.v1.worker.gpu_worker, vllm.model_executor.models.deepseek_v2
$(READY): requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.12 .venv
	$(UV) pip install --quiet --python .venv --requirements requirements.lock --editable .
	$(BIN)/python -c 'import $(TRAINER_IMPORTS); postrain.nvfp4.cpu.compile_kernels()' >.venv/trainer.log 2>&1 & \
		$(BIN)/python -c 'import $(SAMPLER_IMPORTS)' >.venv/sampler.log 2>&1 && wait $$! || { cat .venv/*.log; exit 1; }
	touch $@
