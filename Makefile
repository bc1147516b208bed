PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OTHER_TORCHES := 2.11 2.14
OLDEST_PYTHON ?= python3.10
# The lower bounds of pyproject.toml. The newest are in constraints.txt.
OLDEST_FRAMEWORKS := accelerate==1.14.0 deepspeed==0.20.3 transformers==5.19.0
FRAMEWORK_TESTS := -k "frameworks or deepspeed or released"
# The other environments are folders whose names start so: .venv-torch2.11, .venv-py3.10, .venv-oldest and the like.
OTHER_VENVS ?= .venv
WORKERS ?= 2
PYTEST = pytest -n $(WORKERS) --dist loadgroup
# Without bytecode, every rank would compile the tests anew.
unexport PYTHONDONTWRITEBYTECODE

# The ranks talk on loopback, and meet at a port that is free.
LOOPBACK := $(if $(filter Darwin,$(shell uname)),lo0,lo)
TORCHRUN := GLOO_SOCKET_IFNAME=$(LOOPBACK) NCCL_SOCKET_IFNAME=$(LOOPBACK) OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} \
	$(BIN)/torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1
# Each demo gets a folder of its own. ARGS adds options, as in `make demo ARGS="--data notes.txt"`.
OUT := out/demo-$(shell date +%Y%m%d-%H%M%S)
FINETUNE = examples/finetune.py --batch 64 --steps 4 --no-dropout --save-every 0
# In MiB: room for about half of the largest microbatch that a rank would choose.
MEMORY_CAP ?= 1200

.PHONY: help demo demo-compare test test-all test-gpu test-torch test-frameworks test-oldest-python lint bench sweep
.NOTPARALLEL:

help:
	@echo "make demo                fine-tune distilgpt2 on two ranks, one of which runs out of memory"
	@echo "make demo-compare        the demo, then the same steps in one process, side by side"
	@echo "make test                lint, types and tests"
	@echo "make test-all            the same, with the slow tests, and TRL, sentence-transformers and torchtitan"
	@echo "make test-gpu            tests and benchmarks on CUDA and NCCL, or without a GPU on gloo, with one summary"
	@echo "make test-torch          the tests on torch $(OTHER_TORCHES), each in its own environment"
	@echo "make test-frameworks     the tests of Transformers, Accelerate and DeepSpeed, on their newest and oldest versions"
	@echo "make test-oldest-python  the tests on $(OLDEST_PYTHON), in its own environment"
	@echo "make lint                lint and types only"
	@echo "make bench               time the clip against torch's"
	@echo "make sweep               inject a failure at every block, phase and rank"

demo: $(VENV)/.has-examples
	$(TORCHRUN) --nproc-per-node 2 $(FINETUNE) --layout fsdp --memory-cap $(MEMORY_CAP) --out "$(OUT)" $(ARGS)

demo-compare: demo
	$(BIN)/python $(FINETUNE) --out "$(OUT)-alone" $(ARGS)
	$(BIN)/python examples/finetune_compare.py "$(OUT)" "$(OUT)-alone"

test: lint
	$(BIN)/python -m $(PYTEST) $(ARGS)

test-all: $(VENV)/.has-torchtitan lint
	$(BIN)/python -m $(PYTEST) -m "slow or not slow" $(ARGS)

# With GPU_PYTHON=python3, that interpreter is used as it is, and nothing is installed.
test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.has-test)
	$(or $(GPU_PYTHON),$(BIN)/python) tests/run_on_gpu.py $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-torch: $(OTHER_TORCHES:%=test-torch-%)

test-torch-%:
	test -x $(OTHER_VENVS)-torch$*/bin/pip || $(PYTHON) -m venv $(OTHER_VENVS)-torch$*
	grep -v '^torch==' constraints.txt > $(OTHER_VENVS)-torch$*/constraints.txt
	DS_BUILD_OPS=0 $(OTHER_VENVS)-torch$*/bin/pip install --quiet --constraint $(OTHER_VENVS)-torch$*/constraints.txt \
		"torch==$*.*" --editable ".[test]"
	$(OTHER_VENVS)-torch$*/bin/python -m $(PYTEST) $(ARGS)

test-frameworks: $(VENV)/.has-test
	$(BIN)/python -m $(PYTEST) $(FRAMEWORK_TESTS) $(ARGS)
	test -x $(OTHER_VENVS)-oldest/bin/pip || $(PYTHON) -m venv $(OTHER_VENVS)-oldest
	grep -Ev '^(accelerate|deepspeed|transformers)==' constraints.txt > $(OTHER_VENVS)-oldest/constraints.txt
	DS_BUILD_OPS=0 $(OTHER_VENVS)-oldest/bin/pip install --quiet --constraint $(OTHER_VENVS)-oldest/constraints.txt \
		$(OLDEST_FRAMEWORKS) --editable ".[test]"
	$(OTHER_VENVS)-oldest/bin/python -m $(PYTEST) $(FRAMEWORK_TESTS) $(ARGS)

test-oldest-python:
	$(MAKE) $(OTHER_VENVS)-py3.10/.has-test PYTHON=$(OLDEST_PYTHON) VENV=$(OTHER_VENVS)-py3.10
	$(OTHER_VENVS)-py3.10/bin/python -m $(PYTEST) $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/clip.py $(ARGS)

sweep: $(VENV)/.has-test
	PYTHONPATH=tests $(BIN)/python tests/recovery/recovery_sweep.py

# It asks for a version of datasets that excludes this Transformers, and its test reads no data set.
$(VENV)/.has-torchtitan: $(VENV)/.has-test-all
	$(BIN)/pip install --constraint constraints.txt --no-deps torchtitan
	touch $@

# One mark for each extra, so that pip runs again only when the requirements change.
$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	DS_BUILD_OPS=0 $(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
