# Each target does its own set-up; docs/development.md describes them.

PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
# More extras for the environment: `make test EXTRAS=torch` adds the comparisons with PyTorch.
EXTRAS ?=
# The instruction sets of the stand-alone kernel tests; by default all of the processor's family.
ISAS ?=
# Their compiler, such as clang++; by default the one that CMake finds.
COMPILER ?=
# Passed on to pytest, the benchmark or the installation check.
ARGS ?=

# pip's --no-compile leaves bytecode to be written on first import, for only the modules in use.
unexport PYTHONDONTWRITEBYTECODE

comma := ,
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.venv-tools/bin
NATIVE_SOURCES := $(shell find native -name '*.cc' -o -name '*.h')
BUILD_INPUTS := pyproject.toml $(shell find native -name CMakeLists.txt -o -name '*.cmake') $(NATIVE_SOURCES)
INSTALLED := $(VENV)/installed$(if $(EXTRAS),-$(subst $(comma),-,$(EXTRAS)))
PYTEST := pytest --numprocesses auto --maxprocesses 8 --dist worksteal
# The extras for users that need no GPU.
USER_EXTRAS := digits export images models onnx plot tensorboard
# Without a build, the package runs from src/ on plain XLA.
UNBUILT := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" FLUXLET_NATIVE=0

.PHONY: demo test lint format docs pytest pin-api bench bench-gpu bench-gpu-paper test-gpu \
	test-native test-asan test-tsan test-arm test-macos test-install test-package test-lowest clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py

test: lint docs pytest

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

pytest: $(INSTALLED)
	$(BIN)/$(PYTEST) $(ARGS)

pin-api: $(INSTALLED)
	$(BIN)/python -m tests.api.signatures

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.training $(ARGS)

# These two install nothing and need no network: $(PYTHON) must have JAX for the GPU.
test-gpu:
	$(UNBUILT) FLUXLET_TEST_DEVICE=gpu $(PYTHON) -m pytest tests/gpu $(ARGS)

bench-gpu:
	$(UNBUILT) $(PYTHON) -m benchmarks.gpu $(ARGS)

# Needs Linux, but no GPU.
bench-gpu-paper: .venv-paper/installed
	$(UNBUILT) JAX_PLATFORMS=cpu .venv-paper/bin/python -m benchmarks.gpu_paper $(ARGS)
	$(UNBUILT) JAX_PLATFORMS=cpu .venv-paper/bin/python -m pytest --quiet tests/gpu/compile_for_h100.py

# $(call kernel_tests,BUILD FOLDER,CMAKE OPTIONS): one executable for each instruction set. Those
# that this processor cannot run are reported as skipped.
define kernel_tests
	"$(TOOLS)/cmake" -S native -B $1 -G Ninja -DCMAKE_MAKE_PROGRAM="$(TOOLS)/ninja" \
		-DFLUXLET_TESTS=ON -DFLUXLET_WERROR=ON \
		$(if $(ISAS),-DFLUXLET_ISAS="$(subst $(comma),;,$(ISAS))",-UFLUXLET_ISAS) $2
	"$(TOOLS)/cmake" --build $1
	"$(TOOLS)/ctest" --test-dir $1 --parallel 2 --output-on-failure --no-tests=error
endef

# $(call sanitized,NAME,SANITIZERS): in a folder for each compiler, since CMake cannot change it.
sanitized = $(call kernel_tests,build/$1$(if $(COMPILER),-$(notdir $(COMPILER))),\
	-DFLUXLET_SANITIZE=$2 $(if $(COMPILER),-DCMAKE_CXX_COMPILER=$(COMPILER)))

test-native: test-asan test-tsan

test-asan: .venv-tools/installed
	$(call sanitized,asan,address$(comma)undefined)

test-tsan: .venv-tools/installed
	$(call sanitized,tsan,thread)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv-tools/installed
	$(call kernel_tests,build/aarch64,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;/usr/aarch64-linux-gnu")

# Compiles and links the libraries for macOS on Arm with Zig, and runs nothing. Zig ignores -bundle,
# so it is told -shared. CMake insists on an install_name_tool, which it does not call.
test-macos: .venv-tools/installed .venv-macos/installed
	"$(TOOLS)/cmake" -S native -B build/macos -G Ninja -DCMAKE_MAKE_PROGRAM="$(TOOLS)/ninja" \
		-DFLUXLET_WERROR=ON -DPython_EXECUTABLE="$(CURDIR)/.venv-macos/bin/python" \
		-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_INSTALL_NAME_TOOL=/bin/false \
		-DCMAKE_CXX_COMPILER="$(CURDIR)/.venv-macos/bin/python-zig;c++;-target;aarch64-macos.11.0" \
		-DCMAKE_MODULE_LINKER_FLAGS=-shared
	"$(TOOLS)/cmake" --build build/macos
	rm -rf build/macos/installed
	"$(TOOLS)/cmake" --install build/macos --prefix build/macos/installed
	.venv-macos/bin/python scripts/check_macos.py build/macos/installed

test-install:
	$(PYTHON) scripts/check_install.py $(ARGS)

# From a new environment each time, so that it gets the newest jax.
test-package: test-install
	rm -rf .venv-newest
	$(MAKE) test-install PYTHON=$(NEWEST_PYTHON)
	$(MAKE) pytest PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest EXTRAS=torch ARGS=

# Old releases of matplotlib call what new ones of pyparsing deprecate.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/$(PYTEST) -W ignore::pyparsing.PyparsingDeprecationWarning $(ARGS)

clean:
	rm -rf .venv .venv-* build dist site

# $(call install,EXTRAS): an editable install, which is rebuilt when the C++ changes.
define install
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable ".[test,lint,docs$(if $1,$(comma)$1)]" \
		--config-settings build-dir=$(VENV)/build --config-settings cmake.define.FLUXLET_WERROR=ON
	touch $@ $(VENV)/installed
endef

$(VENV)/installed: $(BUILD_INPUTS)
	$(call install,)

$(VENV)/installed-%: $(BUILD_INPUTS)
	$(call install,$(subst -,$(comma),$*))

.venv-demo/installed: $(BUILD_INPUTS) $(shell find src -name '*.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --no-compile ".[digits]"
	touch $@

# What users install is held at the lowest version that pyproject.toml allows; the tests' tools are not.
.venv-lowest/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	.venv-lowest/bin/uv pip compile pyproject.toml $(addprefix --extra ,$(USER_EXTRAS)) --quiet \
		--python .venv-lowest/bin/python --resolution lowest-direct --no-deps --upgrade \
		--output-file .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --no-compile --constraint .venv-lowest/lowest.txt \
		--editable ".[test]" --config-settings build-dir=.venv-lowest/build
	touch $@

# XLA's CUDA compiler and the assembler, without the gigabytes of libraries that only run programs.
.venv-paper/installed:
	$(PYTHON) -m venv .venv-paper
	.venv-paper/bin/pip install --quiet jax safetensors tqdm platformdirs pytest
	version=$$(.venv-paper/bin/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		.venv-paper/bin/pip install --quiet --no-deps jax-cuda13-pjrt==$$version \
		jax-cuda13-plugin==$$version 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'
	touch $@

# With the jaxlib whose headers an installation is built against.
.venv-macos/installed: pyproject.toml
	$(PYTHON) -m venv .venv-macos
	.venv-macos/bin/python -c 'import sys, tomllib; \
		print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml > .venv-macos/build.txt
	.venv-macos/bin/pip install --quiet --no-compile --no-deps -r .venv-macos/build.txt ziglang lief
	touch $@

.venv-tools/installed:
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install --quiet cmake ninja
	touch $@
