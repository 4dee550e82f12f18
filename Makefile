PYTHON ?= python3
BIN := .venv/bin
# Unlike --constraint, these variables also pin the tools with which pip builds a package.
PINS := PIP_CONSTRAINT="$(CURDIR)/constraints.txt" PIP_BUILD_CONSTRAINT="$(CURDIR)/constraints.txt"
INSTALL := DS_BUILD_OPS=0 $(PINS) $(BIN)/pip install --quiet
# vLLM first: it needs the most memory, and CI then runs it beside the quick tests.
# Training with OpenRLHF takes too long for every run: scripts/integration.sh openrlhf
INTEGRATIONS := vllm trainers gyms
PROGRAMS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rl-rewards

.PHONY: demo demo-hack docs quick test test-gpu test-integration lint

demo: .venv/demo.installed
	rm -rf runs/demo
	$(BIN)/python recipes/trl_grpo.py --output_dir runs/demo
	$(BIN)/rl-rewards report runs/demo/rewards.jsonl --html runs/demo/report.html

demo-hack: .venv/demo.installed
	rm -rf runs/hack
	PYTHON=$(BIN)/python recipes/hack/train.sh --output_dir runs/hack
	$(BIN)/rl-rewards report runs/hack/rewards.jsonl --html runs/hack/report.html

docs: .venv/docs.installed
	$(BIN)/python -m scripts.doc_tables
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/build_site.sh

quick test: export PATH := $(PATH):$(PROGRAMS)-llama.cpp/bin:$(PROGRAMS)-bubblewrap/bin
quick: .venv/dev.installed
	scripts/install_programs.sh "$(PROGRAMS)"
	$(BIN)/pytest -m "not slow"

test: quick
	$(BIN)/pytest -m slow

# In your own environment: it installs and downloads nothing. Every step runs, even after one has failed.
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")'
	status=0; \
	$(PYTHON) -m pytest -m gpu $$(grep -rl --include='*.py' mark.gpu tests/models) || status=1; \
	$(PYTHON) -m scripts.check_shape --shape qwen3-8b || status=1; \
	$(PYTHON) -m benchmarks.reward_model --shape qwen3-8b || status=1; \
	exit $$status

test-integration:
	for name in $(INTEGRATIONS); do PYTHON=$(PYTHON) scripts/integration.sh $$name || exit; done

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first, so that the others build on the pinned version and do not fetch their own.
.venv/torch.installed: constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	touch $@

.venv/demo.installed: .venv/torch.installed pyproject.toml
	$(INSTALL) --editable '.[trl,report]'
	touch $@

.venv/docs.installed: constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[docs]'
	touch $@

.venv/dev.installed: .venv/torch.installed pyproject.toml
	$(INSTALL) --editable '.[dev]'
	touch $@
