# A build that is quick to make and still quick to emulate: no XGrammar, and only the CPU's kernels optimised.
target_sources(glim_host PRIVATE tests/release/no_grammars.c)
set(CMAKE_C_FLAGS_RELEASE -O0)
file(GLOB cpu_kernels src/ops/cpu/*.c)
set_property(SOURCE ${cpu_kernels} PROPERTY COMPILE_OPTIONS -O2)
