# The back end for NVIDIA's GPUs.
set(GLIM_CUDA_ARCHITECTURES native CACHE STRING "The NVIDIA GPUs to compile for: a list such as 80;121, all, or native")
set(release_architectures 80 89 90 100 120 121) # sm_86 runs sm_80's code, and sm_103 runs sm_100's.
set(architectures ${GLIM_CUDA_ARCHITECTURES})
if(architectures STREQUAL all)
  set(architectures ${release_architectures})
elseif(architectures STREQUAL native)
  # These are the machine's cards that glim supports, or Hopper if it has none.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REPLACE "\n" ";" architectures "${cards}")
  list(FILTER architectures INCLUDE REGEX "^([89]|1[0-9])\\.[0-9]$")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(REMOVE_DUPLICATES architectures)
  if(NOT architectures)
    set(architectures 90)
  endif()
endif()

# Sets `variable` to nvcc's options for those of the architectures that can run the kernels in `source`.
function(find_gencodes variable source)
  set(targets ${ARGN})
  # These follow the kernels' requirements. `scripts/test resources` checks that no GPU lacks a kernel that it chooses.
  if(source MATCHES wgmma)
    list(FILTER targets INCLUDE REGEX "^90a?$")
  elseif(source MATCHES /hopper/quant_gemv)
    list(FILTER targets EXCLUDE REGEX "^(8|12)[0-9]$")
  elseif(source MATCHES "/hopper/(mhc_|quant_rows)")
    list(FILTER targets EXCLUDE REGEX "^8[0-9]$")
  endif()
  list(TRANSFORM targets REPLACE "^90$" 90a)
  list(TRANSFORM targets REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
  set(${variable} ${targets} PARENT_SCOPE)
endfunction()

# A file's private symbols are named after a seed and its path, which would differ from build to build.
function(find_naming_options variable source)
  set(path --orig_src_path_name=${source})
  set(${variable} --frandom-seed=${source} -Xcudafe=${path} -Xcicc=${path} PARENT_SCOPE)
endfunction()

list(TRANSFORM architectures REPLACE "^90$" 90a OUTPUT_VARIABLE architecture_names)
list(TRANSFORM architecture_names PREPEND sm_)
list(JOIN architecture_names " " architecture_names)

enable_language(CUDA)
set(gpu_support "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architecture_names}")
set(optimised_cuda_options -std=c++20 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
set(cuda_options ${optimised_cuda_options})
if(GLIM_SLOW_KERNELS)
  list(APPEND cuda_options --Ofast-compile=max)
  string(APPEND gpu_support ", not optimised")
endif()

file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/ops/gpu/*.cu)
add_library(glim_gpu STATIC ${gpu_sources})
target_compile_options(glim_gpu PRIVATE ${cuda_options})
set_property(SOURCE src/ops/gpu/runtime.cu PROPERTY COMPILE_DEFINITIONS GLIM_GPU_ARCHITECTURES="${architecture_names}")
foreach(source ${gpu_sources})
  find_gencodes(targets ${source} ${architectures})
  if(NOT targets) # A file that no chosen GPU can run must still be linked.
    find_gencodes(targets ${source} 90)
  endif()
  find_naming_options(naming ${source})
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${targets} ${naming})
endforeach()

include(cmake/declarations.cmake)
check_declarations(NCCL nccl.h nccl_declarations.cc)
