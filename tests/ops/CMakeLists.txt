# The kernel tests compare GPU kernels with their CPU references. kernel_tests_gpu runs on the CUDA back end, and
# kernel_tests_emulated and kernel_tests_emulated_amd run the same kernels' sources compiled for the CPU.
add_library(kernel_test_timing OBJECT selftest/timing.c)

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cc)

# An emulated GPU with these kernels. It makes the library NAME_gpu, the tests kernel_tests_NAME, and glim_NAME,
# which is the whole program, to try a forward pass of GPU kernels where there is no GPU.
function(add_emulator name)
  set(sources ${emulator_sources})
  foreach(source ${ARGN} ${CMAKE_CURRENT_SOURCE_DIR}/selftest/evict.cu)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    file(CONFIGURE OUTPUT emulated/${path}.cc CONTENT "#include \"${source}\"\n")
    list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/emulated/${path}.cc)
    # Optimising the sanitizers' checks, or a kernel for every format and row count, takes longer than it saves.
    if(GLIM_SANITIZE OR source MATCHES "quant_gemv|quant_rows|quant_small_m|quant_large_m|expand_weights")
      set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/emulated/${path}.cc PROPERTY COMPILE_OPTIONS -Og)
    endif()
  endforeach()

  # A library of its own, so that its thread-local storage is the kernels' shared memory and nothing else.
  add_library(${name}_gpu SHARED ${sources})
  target_compile_definitions(${name}_gpu PUBLIC GLIM_EMULATED)
  target_compile_options(
    ${name}_gpu PRIVATE -Wall -Wno-unknown-pragmas -Wno-maybe-uninitialized -fno-strict-aliasing
                        -fno-semantic-interposition -ftls-model=initial-exec -ffp-contract=off
                        -fsanitize=alignment -fno-sanitize-recover=alignment)
  set_target_properties(${name}_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY emulated)
  target_link_options(${name}_gpu PRIVATE -fsanitize=alignment LINKER:-Bsymbolic)

  add_executable(kernel_tests_${name} selftest/main.c)
  target_link_libraries(kernel_tests_${name} PRIVATE kernel_test_timing glim_host ${name}_gpu)
  add_test(NAME kernel_tests_${name} COMMAND kernel_tests_${name})

  add_executable(glim_${name} ${PROJECT_SOURCE_DIR}/src/cli/main.c)
  target_link_libraries(glim_${name} PRIVATE glim_host ${name}_gpu)
endfunction()

# Kernels that use TMA or wgmma say so in their file's name, and need a GPU.
set(gpu ${PROJECT_SOURCE_DIR}/src/ops/gpu)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${gpu}/*.cu)
list(FILTER kernel_sources EXCLUDE REGEX "/(runtime|limits|[^/]*wgmma[^/]*)\\.cu$")
if(GLIM_EMULATORS)
  add_emulator(emulated ${kernel_sources})
  # These kernels take other paths with 99 KB of shared memory, or without wide clusters.
  add_test(NAME kernel_tests_emulated_sm_120 COMMAND kernel_tests_emulated --emulate-arch sm_120 --kernels hopper
                                                     *_stream_ *_direct_ *_mma_ mix_ sum_mix_ moe_)
endif()

# AMD's 64 lanes and MFMA. The sanitizers have seen the same sources above.
if(GLIM_EMULATORS AND NOT GLIM_SANITIZE)
  file(GLOB portable_sources CONFIGURE_DEPENDS ${gpu}/portable/*.cu)
  add_emulator(emulated_amd ${portable_sources} ${gpu}/kernels.cu)
  target_compile_definitions(emulated_amd_gpu PUBLIC GLIM_AMD)
endif()

if(GLIM_CUDA)
  find_gencodes(gencodes selftest/evict.cu ${architectures})
  add_subdirectory(resources)

  add_executable(kernel_tests_gpu selftest/main.c selftest/evict.cu)
  target_compile_options(kernel_tests_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options};${gencodes}>")
  target_link_libraries(kernel_tests_gpu PRIVATE kernel_test_timing glim_host glim_gpu)

  add_executable(faulty_gpu_glim faulty_gpu.c ${PROJECT_SOURCE_DIR}/src/cli/main.c)
  target_link_libraries(faulty_gpu_glim PRIVATE glim_host glim_gpu)
  target_link_options(faulty_gpu_glim PRIVATE LINKER:--wrap=hopper_attend_wgmma,--wrap=portable_attend)
endif()

add_executable(expert_speed expert_speed.c)
target_compile_options(expert_speed PRIVATE -fopenmp)
target_link_libraries(expert_speed PRIVATE glim_core)
target_link_options(expert_speed PRIVATE LINKER:--wrap=best_int8_routines)

# Once loaded, a library answers to its name before any that the machine has.
add_library(mock_driver SHARED mock_driver.c)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock_driver)
target_link_libraries(test_ops_device PRIVATE -Wl,--no-as-needed mock_driver)
add_library(mock_nccl SHARED mock_nccl.c)
set_target_properties(mock_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY mock_nccl)
target_link_libraries(test_ops_nccl PRIVATE mock_nccl)
