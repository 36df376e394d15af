PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PEERS := .venv-peers/bin
TENSOR_PEERS := .venv-tensor-peers/bin
INSTALL := pip install --quiet --disable-pip-version-check --prefer-binary --no-compile
PINNED := $(INSTALL) --constraint constraints.txt

.PHONY: train test test-simulators lint bench scores simulator-scores

train: .venv/.base
	$(BIN)/python train.py $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-simulators: .venv-mjlab/.ready .venv-gymnax/.ready
	.venv-mjlab/bin/pytest tests/envs/test_mjlab.py $(ARGS)
	.venv-gymnax/bin/pytest tests/envs/test_gymnax.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev .venv-peers/.ready .venv-tensor-peers/.ready
	$(BIN)/python benchmarks/speed.py --peers "$(CURDIR)/$(PEERS)/python" $(ARGS)
	$(BIN)/python benchmarks/tensor_speed.py --peers "$(CURDIR)/$(TENSOR_PEERS)/python"
	$(BIN)/python benchmarks/tensor_scaling.py
	$(BIN)/python benchmarks/parts.py --peers "$(CURDIR)/$(PEERS)/python"
	$(BIN)/python benchmarks/inference.py --peers "$(CURDIR)/$(PEERS)/python"
	$(BIN)/python benchmarks/corners.py --peers "$(CURDIR)/$(PEERS)/python"
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/cpu_contention.py
	$(BIN)/python benchmarks/ablations.py
	$(BIN)/python benchmarks/resilience.py
	$(BIN)/python benchmarks/ray_limits.py

scores: .venv/.dev .venv-peers/.ready
	$(BIN)/python benchmarks/scores.py --peers "$(CURDIR)/$(PEERS)/python" $(ARGS)
	$(BIN)/python benchmarks/time_to_threshold.py --peers "$(CURDIR)/$(PEERS)/python"

simulator-scores: .venv-mjlab/.ready .venv-gymnax/.ready
	.venv-mjlab/bin/python benchmarks/simulator_scores.py mjlab $(ARGS)
	.venv-gymnax/bin/python benchmarks/simulator_scores.py gymnax $(ARGS)

# An environment that is incomplete, or that another Python version made, is replaced.
define create_venv
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || { \
		echo "Fulmen needs Python 3.14, but '$(PYTHON)' is missing or older. Install it, or run: make PYTHON=/path/to/python3.14" >&2; \
		exit 1; }
	@[ -x $(1)/bin/pip ] && [ "$$($(1)/bin/python --version 2>/dev/null)" = "$$($(PYTHON) --version)" ] || \
		$(PYTHON) -m venv --clear $(1)
endef

.venv/.base: pyproject.toml constraints.txt .python-version
	$(call create_venv,.venv)
	$(BIN)/$(PINNED) --editable .
	@touch $@

# Box2D has no wheel for Python 3.14, and pip's isolated build cannot run the swig package that compiles it.
.venv/.dev: .venv/.base
	$(BIN)/$(PINNED) setuptools swig
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/$(PINNED) --no-build-isolation box2d-py
	$(BIN)/$(PINNED) --editable ".[dev]"
	@touch $@

.venv-peers/.ready: benchmarks/peers.txt .python-version
	$(call create_venv,.venv-peers)
	$(PEERS)/$(INSTALL) --requirement $<
	@touch $@

.venv-tensor-peers/.ready: benchmarks/tensor_peers.txt .python-version
	$(call create_venv,.venv-tensor-peers)
	$(TENSOR_PEERS)/$(INSTALL) --requirement $<
	@touch $@

# mjlab 1.6 runs on Python 3.14 but does not declare it. It needs torch.jit.script, which PyTorch 2.16 has removed, and
# 1.6.2 pins a wandb that is older than Fulmen's.
.venv-mjlab/.ready: pyproject.toml .python-version
	$(call create_venv,.venv-mjlab)
	.venv-mjlab/bin/$(INSTALL) --ignore-requires-python --editable ".[export,video]" mjlab==1.6.1 "torch==2.11.*" pytest hypothesis
	@touch $@

.venv-gymnax/.ready: pyproject.toml .python-version
	$(call create_venv,.venv-gymnax)
	.venv-gymnax/bin/$(INSTALL) --editable ".[export,gymnax]" pytest hypothesis
	@touch $@
