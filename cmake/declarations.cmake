# glim declares HIP's, NCCL's and RCCL's functions itself. Where such a library's header is installed, the build
# of glim_gpu compares the two.
function(check_declarations name header source)
  find_path(${name}_HEADERS ${header} PATHS /opt/rocm/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(NOT ${name}_HEADERS)
    message(STATUS "No ${header}: glim's declarations of ${name} go unchecked")
    return()
  endif()
  add_library(${name}_declarations OBJECT tests/ops/${source})
  target_include_directories(${name}_declarations PRIVATE tests)
  target_include_directories(${name}_declarations SYSTEM PRIVATE ${${name}_HEADERS} ${HIP_HEADERS}
                                                                 ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(${name}_declarations PRIVATE ${ARGN})
  add_dependencies(glim_gpu ${name}_declarations)
endfunction()
