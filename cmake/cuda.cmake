# The back end for NVIDIA's GPUs: the hopper kernels for sm_90a, and the rest for each chosen architecture.
set(GLIM_CUDA_ARCHITECTURES 90 CACHE STRING "The NVIDIA GPUs to compile for: a list such as 80;121, or all")
set(architectures ${GLIM_CUDA_ARCHITECTURES})
if(architectures STREQUAL all)
  set(architectures 80 89 90 100 120 121)
endif()
list(TRANSFORM architectures REPLACE "^90$" 90a)
list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE gencodes)
list(TRANSFORM architectures PREPEND sm_)
list(JOIN architectures " " architectures)

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(gpu_support "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
set(cuda_options -std=c++20 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
# For a machine that runs no kernel. It is not cached, so the next build without it has fast kernels again.
if(DEFINED ENV{GLIM_SLOW_KERNELS})
  list(APPEND cuda_options --Ofast-compile=max)
  string(APPEND gpu_support ", not optimised")
endif()

file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/ops/gpu/*.cu)
add_library(glim_gpu STATIC ${gpu_sources})
target_compile_options(glim_gpu PRIVATE ${cuda_options})
set_property(SOURCE src/ops/gpu/runtime.cu PROPERTY COMPILE_DEFINITIONS GLIM_GPU_ARCHITECTURES="${architectures}")
foreach(source ${gpu_sources})
  set(targets ${gencodes})
  if(source MATCHES /hopper/)
    set(targets -gencode=arch=compute_90a,code=sm_90a)
  endif()
  # A file's private symbols are named after a seed and its path, which would differ from build to build.
  set(path --orig_src_path_name=${source})
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${targets} --frandom-seed=${source} -Xcudafe=${path}
                                                         -Xcicc=${path})
endforeach()

include(cmake/declarations.cmake)
check_declarations(NCCL nccl.h nccl_declarations.cc)
