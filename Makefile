# Sets up whatever is missing, then builds with CMake. Downloads and llama.cpp's build are kept in
# KVSKIM_CACHE (default ~/.cache/kvskim), and an interrupted set-up goes on where it stopped.

DEFAULT_MODEL := ibm-granite/granite-4.0-350m
MODEL ?= $(DEFAULT_MODEL)
PREFIX ?= /usr/local
NOVEL := python/kvskim/_eval/tasks/frankenstein.txt
LLAMA_PROGRAMS := llama-server llama-bench llama-perplexity llama-imatrix test-backend-ops \
	test-llama-archs ggml-rpc-server
QUESTION := What is the first name of the sister that these letters are written to? Answer in one sentence.
CTEST := OMP_WAIT_POLICY=passive ctest -j2 --output-on-failure --test-dir
PYTEST := KVSKIM_TEST_MODEL="$$(scripts/model.sh $(DEFAULT_MODEL))" "$$(scripts/python.sh dev)/python" -m pytest
VLLM_VERSIONS ?= 0.36.0
# Newer releases need Triton on a CPU too. With no GPU visible, they take its interpreter.
INTERPRETED := VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
# PyTorch maps each large tensor afresh, so its tests spend long in page faults on small pages.
HUGE_PAGES := GLIBC_TUNABLES=glibc.malloc.hugetlb=1
NO_OPENMP := KVSKIM_NO_OPENMP=1 scripts/llama.sh build ggml-cpu
SIDE_BY_SIDE = $(if $(findstring jobserver,$(MAKEFLAGS)),,-j2)
export MODEL LLAMA_DIR PREFIX KVSKIM_CACHE
# The environments are installed without bytecode, and importing PyTorch from source is slow.
unexport PYTHONDONTWRITEBYTECODE

.SILENT:
.PHONY: run test test-c test-gate test-transformers test-vllm test-sanitize test-emulated gpu-check gpu-kit lint build model install dist test-hosts portable \
	bench-shapes bench-prefill bench-builds bench-vllm bench-prompt \
	bench-generate bench-vestige eval-vestige measurements \
	clean package packages shimmed-library program plain-program llama-programs tested-programs test-models \
	environments

define needs
echo "make $@: the first time takes about $(1) on two cores and up to $(2) of disk in" \
	"$${KVSKIM_CACHE:-~/.cache}. It needs root, or sudo, only if system packages are missing." >&2
endef

define link-llama-programs
folder=$$(scripts/llama.sh build $(LLAMA_PROGRAMS)) && for program in $(LLAMA_PROGRAMS); do \
	if [ -x "$$folder/$$program" ]; then ln -sf "$$folder/$$program" build/bin/; fi; done
endef

# Records a model's attention calls at DEPTHS, once, and names the file in $rows.
define record-rows
rows="build/rows/$$MODEL-$$(echo $(DEPTHS) | tr ' ' -)" && mkdir -p "$${rows%/*}" && \
	{ [ -f "$$rows" ] || build/bin/kvskim exec -p dense -- build/bin/record_rows "$$(scripts/model.sh "$$MODEL")" \
		$(NOVEL) "$$rows" $(DEPTHS); }
endef

# A llama-server in PATH is used if it can answer under kvskim. Otherwise the pinned one is built.
run: export KVSKIM_QUICK_LLAMA := 1
run:
	$(call needs,13 minutes,7 GB)
	$(MAKE) --no-print-directory $(SIDE_BY_SIDE) plain-program model >/dev/null
	model=$$(scripts/model.sh "$$MODEL") && kept=$$(mktemp -d) && trap 'rm -rf "$$kept"' EXIT && \
	if ! build/plain/bin/kvskim ask -m "$$model" -f LICENSE -n 1 "What is this?" >/dev/null 2>&1; then \
		PATH=$$(scripts/llama.sh build llama-server):$$PATH; fi && \
	echo "Asking $$(command -v llama-server) about examples/letters.txt: $(QUESTION)" >&2 && \
	build/plain/bin/kvskim ask -m "$$model" -f examples/letters.txt -p auto --compare \
		--cache-dir "$$kept" "$(QUESTION)"

# The C tests come last, since they can fill both cores once CI's other suites have ended.
test:
	$(call needs,25 minutes,8 GB)
	scripts/packages.sh build test
	$(MAKE) --no-print-directory $(SIDE_BY_SIDE) tested-programs test-models >/dev/null
	$(PYTEST)
	$(CTEST) build

# Whole evaluations: exact attention must pass the quality gate, and what does harm must fail it.
test-gate: build test-models
	$(PYTEST) -m gate

# The tests of other people's builds, with a real pip install of llama-cpp-python, which compiles.
test-hosts: tested-programs test-models
	LLAMA_CPP_PYTHON="$$(scripts/python.sh llama-cpp-python)/python" $(PYTEST) tests/test_hosts.py

# The library alone, with its GPU kernels run on the CPU: no download, and about a minute.
test-c: shimmed-library
	cmake --build build/library
	$(CTEST) build/library

test-transformers: package shimmed-library
	"$$(scripts/python.sh transformers-oldest)/python" -m pytest python/tests -m "not once"
	$(HUGE_PAGES) KVPRESS_PYTHON="$$(scripts/python.sh kvpress)/python" \
		"$$(scripts/python.sh transformers)/python" -m pytest python/tests

test-vllm: package shimmed-library
	$(HUGE_PAGES) "$$(scripts/vllm.sh)/python" -m pytest python/tests_vllm
	for version in $(VLLM_VERSIONS); do newer=$$(scripts/vllm_newer.sh $$version) && \
		PYTHONPATH="$$PYTHONPATH:$$newer" $(INTERPRETED) "$$(scripts/vllm.sh)/python" -m pytest \
		python/tests_vllm -m each_release || exit; done

test-sanitize:
	scripts/packages.sh build test
	scripts/build.sh build/sanitize -DKVSKIM_TESTS=ON -DKVSKIM_SANITIZE=ON -DKVSKIM_CUDA=OFF \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-O1 -g1"
	$(CTEST) build/sanitize -E test_million
	KVSKIM_BUILD=build/sanitize $(PYTEST) -m sanitize
	cmake -S . -B build/threads -G Ninja --log-level=WARNING -DKVSKIM_TESTS=ON -DKVSKIM_CUDA=OFF \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-O1 -g1 -fsanitize=thread" \
		-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON
	cmake --build build/threads --target test_threads
	cd build/threads && setarch -R tests/test_threads

test-emulated: shimmed-library
	scripts/emulated.sh

gpu-check:
	scripts/gpu_check.sh $(OPTIONS)

# What gpu-check cannot download, to carry to its machine in build/gpu-kit.
gpu-kit: DEPTHS := 8192
gpu-kit: tested-programs
	mkdir -p build/gpu-kit
	python="$$(scripts/python.sh dev)/python" && $(record-rows) && \
		"$$python" bench/recorded.py "$$rows" build/gpu-kit/rows && \
		"$$python" -m pip download -q --no-deps -d build/gpu-kit \
			"$$(grep ^transformers scripts/requirements/transformers-oldest.txt)"

lint:
	scripts/packages.sh build test lint emulate
	scripts/lint.sh

build: llama-programs

model: packages
	scripts/model.sh "$$MODEL"

install: portable
	cmake --install build/portable --prefix "$$PREFIX"
	cd "$$PREFIX/lib/kvskim/commands" && python3 -m venv venv && \
		venv/bin/pip install -q --disable-pip-version-check -r requirements.txt

dist: portable
	name=$$(build/portable/bin/kvskim --version | tr ' ' -)-linux-$$(uname -m) && \
		rm -rf build/dist && cmake --install build/portable --prefix "build/dist/$$name" >/dev/null && \
		cp -r LICENSE README.md docs "build/dist/$$name" && \
		tar -C build/dist --owner=0 --group=0 --remove-files -czf "build/dist/$$name.tar.gz" "$$name" && \
		echo "build/dist/$$name.tar.gz"

bench-shapes: tested-programs
	"$$(scripts/python.sh dev)/python" bench/bench_shapes.py \
		--stock "$$(scripts/llama.sh build ggml-cpu)/libggml-cpu.so" $(OPTIONS)

bench-prefill: DEPTHS ?= 8192 32768
bench-prefill: tested-programs
	$(record-rows) && build/bin/bench_prefill "$$rows" $(OPTIONS)

bench-builds: build
	"$$(scripts/python.sh dev)/python" bench/bench_builds.py "$$(scripts/model.sh "$$MODEL")" \
		--no-openmp "$$($(NO_OPENMP))" --conda "$$(scripts/conda_llama.sh)" \
		--python "$$(scripts/python.sh llama-cpp-python)/python" $(OPTIONS)

bench-prompt: build
	"$$(scripts/python.sh dev)/python" bench/bench_prompt.py "$$(scripts/model.sh "$$MODEL")" \
		$(NOVEL) $(OPTIONS)

# HOST is transformers, kvpress or vllm.
bench-generate: HOST := transformers
bench-generate: package
	"$$($(if $(filter vllm,$(HOST)),scripts/vllm.sh,scripts/python.sh $(HOST)))/python" \
		bench/time_generate.py $(HOST) $(NOVEL) $(OPTIONS)

bench-vllm: package
	"$$(scripts/vllm.sh)/python" bench/bench_vllm.py "$$MODEL" $(NOVEL) $(OPTIONS)

bench-vestige: package
	"$$(scripts/python.sh transformers)/python" bench/bench_vestige.py $(OPTIONS)

eval-vestige: package
	python="$$(scripts/python.sh transformers)/python" && \
		{ [ -d build/recall-model ] || "$$python" bench/train_recall_model.py build/recall-model; } && \
		"$$python" bench/eval_recall_model.py build/recall-model $(OPTIONS)

# The docs' tables and the README's picture, from bench/results.
measurements:
	python="$$(scripts/python.sh commands)/python" && "$$python" bench/write_tables.py && \
		"$$python" bench/plot_prompt.py >docs/prompt.svg

clean:
	rm -rf build

# The Python package, as pip installs it, for all the environments to share.
test-transformers test-vllm bench-generate bench-vllm bench-vestige eval-vestige: \
	export PYTHONPATH := $(CURDIR)/build/python
package: packages
	rm -rf build/python
	"$$(scripts/python.sh transformers)/pip" install -q --no-deps --target build/python \
		--config-settings build-dir=build/wheel . --disable-pip-version-check

packages:
	scripts/packages.sh build

shimmed-library:
	scripts/packages.sh build test
	cmake -S . -B build/library -G Ninja -DKVSKIM_TESTS=ON -DKVSKIM_CUDA=OFF --log-level=WARNING
	cmake --build build/library --target kvskim_shimmed

portable: export KVSKIM_PORTABLE := 1
portable: packages
	scripts/llama.sh build llama-server >/dev/null
	scripts/build.sh build/portable

program: packages
	scripts/build.sh build

# With no llama.cpp.
plain-program: packages
	KVSKIM_NO_LLAMA=1 scripts/build.sh build/plain

tested-programs:
	scripts/build.sh build -DKVSKIM_TESTS=ON
	$(link-llama-programs)
	$(NO_OPENMP) >/dev/null

test-models:
	scripts/model.sh $(DEFAULT_MODEL)
	scripts/python.sh dev

# All that the tests and the linters download.
environments: test-models
	for name in transformers transformers-oldest kvpress nvcc; do scripts/python.sh $$name || exit; done
	for version in $(VLLM_VERSIONS); do scripts/vllm_newer.sh $$version || exit; done
	if command -v micromamba >/dev/null; then scripts/conda_llama.sh; fi

llama-programs: program
	$(link-llama-programs)
