PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: gpu opencl sycl demo test test-slow test-onnx test-torch test-shapes fuzz soak cross lint conformance survey bench frameworks wheel-check

demo: .venv/.package
	@$(BIN)/python examples/demo.py

test: .venv/.peers .venv/.emulators
	$(BIN)/python -m pytest -q -n auto

test-onnx: .venv/.peers
	$(BIN)/python -m pytest -q -n auto -m slow tests/test_onnx_nodes.py tests/test_onnx.py tests/test_onnx_differential.py

# Every operator of PyTorch's op_db that runs in dnnjit, against eager.
test-torch: .venv/.peers
	$(BIN)/python -m pytest -q -n auto -m slow tests/test_torch_op_db.py

test-slow: .venv/.peers
	$(BIN)/python -m pytest -q -n auto -m slow

# The suite as AVX-512 and Arm machines plan it, with their kernels run in this CPU's instructions.
test-shapes: .venv/.peers
	$(BIN)/python -m pytest -q -n auto --shape avx512
	$(BIN)/python -m pytest -q -n auto --shape amx
	$(BIN)/python -m pytest -q -n auto --shape neon

# The parsers and the public functions, on spoilt input: planned only, then with IR, then run. FIRST chooses the examples.
FIRST ?= 0
fuzz: export PYTHONPATH := $(CURDIR)/tests
fuzz: .venv/.peers
	$(BIN)/python -m fuzzing --first $(FIRST) --count 10000
	$(BIN)/python -m fuzzing --first $(FIRST) --count 3000 --depth emit calls sizes graphs onnx_nodes
	$(BIN)/python -m fuzzing --first $(FIRST) --count 1000 --depth run

# Every level's exported code, in emulators. It fetches them into .cross and .venv.
cross: .venv/.dev
	$(BIN)/python scripts/cross.py

# benchdnn's smoke files, whole, on the first OpenCL device: PoCL, unless there is a GPU.
opencl: .venv/.peers
	$(BIN)/python scripts/devices.py opencl

# A sample of them on SYCL's CPU device. Intel's runtime takes 1.6 GB, so it has an environment of its own.
sycl: build/sycl/.ready
	OCL_ICD_FILENAMES=$(CURDIR)/build/sycl/lib/libintelocl.so build/sycl/bin/python scripts/devices.py sycl --sample 4

# On an NVIDIA or AMD GPU: the races, the engine's tests and the smoke files. GPU_PYTHON may be any with torch for it.
GPU_PYTHON ?= $(BIN)/python
gpu: export TRITON_INTERPRET = 0
gpu: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.peers)
	@$(GPU_PYTHON) scripts/gpu_race.py; status=$$?; \
	$(GPU_PYTHON) -m pytest -q -m "" tests/test_triton.py -k "not sm_90 and not gfx942" || status=1; \
	$(GPU_PYTHON) scripts/devices.py cuda || status=1; \
	exit $$status

build/sycl/.ready: pyproject.toml
	@$(PYTHON) -m venv build/sycl
	@build/sycl/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[sycl]" intel-opencl-rt
	@touch $@

# 20,000 problems on eight threads, with forks, Ctrl-C and a damaged cache.
soak: .venv/.package
	$(BIN)/python scripts/soak.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

conformance: .venv/.peers
	$(BIN)/python scripts/conformance.py

# Random problems against oneDNN, which ONEDNN_PREFIX must name. It takes about half an hour.
survey: .venv/.peers
	$(BIN)/python scripts/survey.py

bench: .venv/.peers
	$(BIN)/python scripts/speed.py

frameworks: .venv/.peers
	$(BIN)/python scripts/frameworks.py

# The README's first example, on the built wheel alone: outside the checkout, and with no compiler on PATH.
wheel-check: .venv/.dev
	@set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	awk '/^```/ && inside {exit} inside; /^```python/ {inside = 1}' README.md > "$$work/example.py"; \
	test -s "$$work/example.py" || { echo "README.md has no python example" >&2; exit 1; }; \
	$(BIN)/python -m build --quiet --wheel --outdir "$$work"; \
	$(BIN)/python -m venv "$$work/venv"; \
	cd "$$work"; \
	PATH="$$work/venv/bin" python -m pip install --quiet --disable-pip-version-check --only-binary :all: ./*.whl; \
	PATH="$$work/venv/bin" DNNJIT_CACHE_DIR="$$work/cache" python -I example.py; \
	echo "The wheel runs the README's first example."

$(BIN)/python:
	@$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/python
	@echo "Installing dnnjit in .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.package
	@echo "Installing the development tools"
	@$(INSTALL) --editable ".[dev]"
	@touch $@

.venv/.emulators: .venv/.peers
	@echo "Fetching the emulators"
	@$(BIN)/python scripts/cross.py --install neon_bf16 avx512_bf16 || echo "Some are missing here: their samples are skipped"
	@touch $@

.venv/.peers: .venv/.dev
	@echo "Installing PyTorch, ONNX Runtime and OpenCL"
	@$(INSTALL) torch==2.13.0 expecttest transformers onnx onnxruntime pyopencl
	@$(BIN)/python scripts/opencl_driver.py
	@$(INSTALL) --only-binary :all: triton || echo "Triton has no wheel here: the cuda engine's tests are skipped"
	@touch $@
