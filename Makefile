# A front for CMake and scripts/. `make CMAKE_FLAGS=-DGLIM_CUDA=OFF` builds the CPU back end alone.
BUILD ?= build
# The NVIDIA architectures to compile for, such as "80;121", or all. By default, the machine's cards, or else Hopper.
ifdef GPUS
override CMAKE_FLAGS += "-DGLIM_CUDA_ARCHITECTURES=$(GPUS)"
endif
JOBS ?= $(shell nproc)
export CMAKE_GENERATOR ?= $(if $(shell command -v ninja),Ninja,Unix Makefiles)

.PHONY: glim everything rocm plugin dist configure test test-gpu lint format clean

glim: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target glim

everything: override CMAKE_FLAGS += -DGLIM_TESTS=ON
everything: configure
	cmake --build $(BUILD) --parallel $(JOBS)

rocm:
	$(MAKE) glim BUILD=$(BUILD)-rocm CMAKE_FLAGS="$(CMAKE_FLAGS) -DGLIM_ROCM=ON"

plugin: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target plugin

dist:
	$(MAKE) configure BUILD=$(BUILD)-dist GPUS="$(or $(GPUS),all)"
	cmake --build $(BUILD)-dist --parallel $(JOBS)
	scripts/dist $(BUILD)-dist

configure:
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)

test:
	scripts/test

test-gpu: everything
	GLIM_BUILD=$(BUILD) tests/gpu/run

lint:
	scripts/lint

format:
	scripts/lint --format

clean:
	rm -rf build build-arm64 build-arm64-cuda build-asan build-ci build-dist build-fuzz build-lint build-resources \
	    build-rocm build-root build-tsan
