# Each target makes its own virtual environment, and makes it again when its inputs change.
#   PYTHON  the interpreter to build it from: 3.11 or later
#   EXTRAS  more of the extras in pyproject.toml, separated by commas
PYTHON ?= python3
export PYTHON EXTRAS

# CUDA 13 needs driver 580 or later.
GPU_EXTRA = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 > 0 { print($$1 >= 580 ? ",cuda" : ",cuda12") }')

# $(call environment,FOLDER,EXTRAS OF THE TARGET)
define environment
	@set -e; extras="$(2)$${EXTRAS:+,$$EXTRAS}"; version=$$("$$PYTHON" -VV); \
	inputs="$$version $$extras $$PWD $$(cksum < pyproject.toml)"; \
	if [ "$$(cat $(1)/inputs 2>/dev/null)" != "$$inputs" ]; then \
		echo "Installing zeropp-jax[$$extras] into $(1)"; \
		"$$PYTHON" -m venv --clear $(1); \
		$(1)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$$extras]"; \
		printf '%s\n' "$$inputs" > $(1)/inputs; \
	fi
endef

.PHONY: demo test test-quick test-slow lint gpu-check

demo:
	$(call environment,.venv-demo,examples$(if $(EXTRAS),,$(GPU_EXTRA)))
	.venv-demo/bin/python examples/train_gpt.py

test:
	$(call environment,.venv-test,dev)
	.venv-test/bin/python -m pytest --numprocesses=2 --dist=worksteal -m 'not slow'

test-quick:
	$(call environment,.venv-test,dev)
	.venv-test/bin/python -m pytest -m quick

test-slow:
	$(call environment,.venv-test,dev)
	.venv-test/bin/python -m pytest --numprocesses=2 --dist=worksteal -m slow

lint:
	$(call environment,.venv-test,dev)
	.venv-test/bin/python -m ruff check
	.venv-test/bin/python -m ruff format --check
	.venv-test/bin/lint-imports --no-cache --no-logo
	.venv-test/bin/python -m mypy

# This one installs nothing: PYTHON must have JAX for the GPU, and the `examples` extra's packages.
gpu-check:
	"$$PYTHON" benchmarks/gpu_check.py
