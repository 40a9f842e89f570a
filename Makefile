# Each target builds the environment that it needs. PYTEST_ARGS is passed on to pytest.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/accelerator-connector
INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
BIN = .venv/bin
BACKENDS = .venv-backends/bin
# Python's version, then torch's.
NEWEST_TORCH = 3.13 '2.14.1=cpu*'
SIMULATOR = tests/cuda/simulator
COMPILE = -m compileall -qq accelerator_connector benchmarks tests
SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
GPU_SUMMARY ?= gpu-summary.md

.PHONY: demo test test-slow backends test-backends test-cuda-sim test-gpu test-torch-versions test-cluster test-ray lint bench soak clean
.PHONY: byte-code other-torches test-lightning-libraries

demo: .venv/.demo
	$(BIN)/python examples/digits.py --strategy ddp_sharded --accelerator cpu --devices 2

test: byte-code
	$(BIN)/python -m pytest -m "not slow and not cluster" $(PYTEST_ARGS)

test-slow: byte-code
	$(BIN)/python -m pytest -m "slow and not backend and not cluster" --fail-on-skip $(PYTEST_ARGS)

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile these again.
byte-code: .venv/.dev
	-$(BIN)/python $(COMPILE)

backends: .venv-backends/.installed other-torches

other-torches:
	scripts/make-xla-env.sh "$(CACHE)/xla"
	scripts/make-torch-env.sh "$(CACHE)/newest-torch" $(NEWEST_TORCH)

test-backends: backends byte-code
	$(BACKENDS)/python -m pytest -m backend --ignore-glob "*xla*" --fail-on-skip $(PYTEST_ARGS)
	"$(CACHE)/xla/bin/python" -m pytest tests/strategies/xla tests/compat/test_torch_xla.py --fail-on-skip $(PYTEST_ARGS)

# The XLA environment has the oldest torch that is supported.
test-torch-versions: other-torches
	"$(CACHE)/xla/bin/python" -m pytest tests/compat/test_torch.py tests/compat/quick_conformance.py --fail-on-skip $(PYTEST_ARGS)
	"$(CACHE)/newest-torch/bin/python" -m pytest tests/compat/test_torch.py tests/compat/quick_conformance.py --fail-on-skip $(PYTEST_ARGS)

test-cuda-sim: .venv-backends/simulated_cuda.so byte-code
	PYTHONPATH=$(CURDIR)/$(SIMULATOR) SIMULATED_CUDA_LIBRARY=$(CURDIR)/$< \
		$(BACKENDS)/python -m pytest -m "cuda and not hardware" --fail-on-skip $(PYTEST_ARGS)

# With the torch of $(PYTHON), which also needs pytest and pytest-timeout. It downloads nothing.
test-gpu:
	$(PYTHON) scripts/check_gpus.py $(GPU_SUMMARY)

# As root, after `apt-get install slurm-wlm munge iproute2 openmpi-bin mpich`.
test-cluster: .venv/.dev
	$(BIN)/python -m pytest -m "cluster and not backend" --ignore tests/cluster/test_ray.py --fail-on-skip $(PYTEST_ARGS)

# On the same cluster. Ray takes too long to install and start for CI, which replays its recorded variables.
test-ray: .venv/.dev
	$(BIN)/python $(INSTALL) --editable ".[ray]"
	$(BIN)/python -m pytest tests/cluster/test_ray.py --fail-on-skip $(PYTEST_ARGS)

# Four libraries that build Lightning's Trainer themselves. They are too large for CI.
test-lightning-libraries: .venv-libraries/.installed
	.venv-libraries/bin/python -m pytest tests/integrations/libraries/check.py $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip has compiled the peers' byte code, but not that of an editable install. A missed target stops no other script.
bench: .venv-bench/.installed .venv/.dev backends
	.venv-bench/bin/python -m compileall -q accelerator_connector
	.venv-bench/bin/python -m benchmarks $(BENCH_ARGS)
	$(BIN)/python -m benchmarks.chart benchmarks.json benchmarks.png
	status=0; \
	for name in tune_sweep planning hostlists scale_coordinator scale_training model_parallel scale_checkpoints; do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; \
	$(BACKENDS)/python benchmarks/pretrained_memory.py && exit $$status

soak: .venv/.demo
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/soak.py --background

clean:
	rm -rf .venv .venv-backends .venv-bench .venv-libraries dist

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	$(PYTHON) -m venv $*

.venv/.demo: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) --editable . scikit-learn
	touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	touch $@

# It sees the packages of .venv through a .pth file, and adds DeepSpeed and Horovod, which build against that torch.
.venv-backends/.installed: .venv/.dev | .venv-backends/pyvenv.cfg
	$(BIN)/python $(SITE_PACKAGES) >"$$($(BACKENDS)/python $(SITE_PACKAGES))/venv.pth"
	$(BACKENDS)/python $(INSTALL) --editable . wheel
	$(BACKENDS)/python $(INSTALL) --no-build-isolation deepspeed
	HOROVOD_QUICK_BUILD=1 scripts/build-horovod.sh $(BACKENDS)/python "$(CACHE)"
	touch $@

.venv-backends/simulated_cuda.so: $(SIMULATOR)/kernels.cpp .venv-backends/.installed
	$(SIMULATOR)/build.sh $(BACKENDS)/python $@

# No transformers or matplotlib here: Lightning imports them if it finds them, and would seem slower than it is.
.venv-bench/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt | .venv-bench/pyvenv.cfg
	.venv-bench/bin/python $(INSTALL) --editable . wheel --requirement benchmarks/requirements.txt
	.venv-bench/bin/python $(INSTALL) --no-build-isolation deepspeed
	touch $@

.venv-libraries/.installed: pyproject.toml constraints.txt | .venv-libraries/pyvenv.cfg
	.venv-libraries/bin/python $(INSTALL) --editable ".[lightning]" pytest pytest-timeout \
		chemprop darts neuralforecast pytorch-forecasting
	touch $@
