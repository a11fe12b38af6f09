# The back end for AMD's GPUs: the portable kernels, compiled with a Clang that needs no ROCm installation.
find_program(GLIM_HIP_COMPILER NAMES clang++-22 amdclang++ REQUIRED)
set(GLIM_AMD_ARCHITECTURES gfx942 gfx950 CACHE STRING "The AMD GPUs to compile for")

list(JOIN GLIM_AMD_ARCHITECTURES " " architectures)
set(gpu_support "HIP for ${architectures}")

list(TRANSFORM GLIM_AMD_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE hip_flags)
list(APPEND hip_flags -x hip -std=c++20 -O3 -fPIC -fno-strict-aliasing -nogpuinc -nogpulib -DGLIM_AMD
     "-DGLIM_GPU_ARCHITECTURES=\"${architectures}\""
     -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -include ops/gpu/amd_language.cuh
     -Wall -Wextra -Wno-missing-field-initializers -Wno-missing-braces -Wno-unused-function)
# A kernel that spills registers has a stack frame. Too much static shared memory is an error anyway.
list(APPEND hip_flags -Xarch_device -Wframe-larger-than=0)
# Clang copies constants to the device, `kernel` structs and their host functions' addresses included. Only
# the kernels proper are exported, so that the linker drops those.
file(CONFIGURE OUTPUT rocm/exports CONTENT "{ global: _Z*; local: *; };\n")
list(APPEND hip_flags -Xoffload-linker --version-script=${CMAKE_BINARY_DIR}/rocm/exports
     -Xoffload-linker --gc-sections)
if(GLIM_WERROR)
  list(APPEND hip_flags -Werror)
endif()

file(GLOB hip_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/ops/gpu/portable/*.cu)
foreach(source ${hip_sources} src/ops/gpu/kernels.cu src/ops/gpu/runtime.cu)
  get_filename_component(name ${source} NAME_WE)
  set(object ${CMAKE_BINARY_DIR}/rocm/${name}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${GLIM_HIP_COMPILER} ${hip_flags} -MD -MF ${object}.d -c ${PROJECT_SOURCE_DIR}/${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Compiling ${source} for AMD"
    VERBATIM)
  list(APPEND hip_objects ${object})
endforeach()
add_library(glim_gpu STATIC ${hip_objects} src/ops/gpu/no_limits.c)

include(cmake/declarations.cmake)
check_declarations(HIP hip/hip_runtime_api.h hip_declarations.cc)
check_declarations(RCCL rccl/rccl.h nccl_declarations.cc GLIM_AMD)
