# A build that is quick to make and still quick to emulate: no XGrammar, and only the CPU's kernels optimised.
target_sources(glim_host PRIVATE tests/release/no_grammars.c)
set(CMAKE_C_FLAGS_RELEASE -O0)
file(GLOB cpu_kernels src/ops/cpu/*.c)
set_property(SOURCE ${cpu_kernels} PROPERTY COMPILE_OPTIONS -O2)

# The tiny models have no 4-bit weights, so they do not reach all of NEON's loops.
find_library(CMOCKA cmocka REQUIRED)
add_executable(test_cpu_vectors tests/ops/test_cpu_vectors.c)
target_include_directories(test_cpu_vectors PRIVATE tests)
target_link_libraries(test_cpu_vectors PRIVATE glim_core ${CMOCKA})
