# A build that is quick to make and still quick to emulate: no XGrammar, and only the CPU's kernels optimised.
target_sources(glim_text PRIVATE tests/release/no_grammars.c)
set(CMAKE_C_FLAGS_RELEASE -O0)
file(GLOB_RECURSE cpu_kernels src/ops/cpu/*.c)
set_property(SOURCE ${cpu_kernels} PROPERTY COMPILE_OPTIONS -O2)

# The tiny models have no 2- to 4-bit weights, so they do not reach all of NEON's loops.
find_library(CMOCKA cmocka REQUIRED)
foreach(test test_cpu_vectors test_cpu_gemv)
  add_executable(${test} tests/ops/${test}.c)
  target_include_directories(${test} PRIVATE tests)
  target_link_libraries(${test} PRIVATE glim_core ${CMOCKA})
endforeach()
