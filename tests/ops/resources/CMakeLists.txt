# What `scripts/test resources` reads: the compiler's reports on the kernels, and the launches that each GPU would get.

# The target reports_ARCH compiles the device code as a release does, and keeps what ptxas says about each file in
# sm_ARCH/. The files at the top of src/ops/gpu have none of a model's kernels.
list(FILTER gpu_sources INCLUDE REGEX "^src/ops/gpu/.*/")
separate_arguments(release_flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS} ${CMAKE_CUDA_FLAGS_RELEASE}")
foreach(architecture ${release_architectures})
  set(cubins)
  foreach(source ${gpu_sources})
    find_gencodes(gencode ${source} ${architecture})
    if(NOT gencode)
      continue()
    endif()
    find_naming_options(naming ${source})
    string(REGEX REPLACE "^src/ops/gpu/(.*)\\.cu$" "${CMAKE_CURRENT_BINARY_DIR}/sm_${architecture}/\\1" stem ${source})
    get_filename_component(folder ${stem} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    add_custom_command(
      OUTPUT ${stem}.cubin ${stem}.txt
      COMMAND sh -c "\"$@\" 2>\"$0\" || ! cat \"$0\"" ${stem}.txt
              ${CMAKE_CUDA_COMPILER} ${release_flags} ${optimised_cuda_options} ${gencode} ${naming}
              -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
              -Xptxas=--verbose -MD -MF ${stem}.d --cubin ${PROJECT_SOURCE_DIR}/${source} -o ${stem}.cubin
      DEPFILE ${stem}.d
      COMMENT "Compiling ${source} for sm_${architecture}"
      VERBATIM)
    list(APPEND cubins ${stem}.cubin)
  endforeach()
  # A report outlives its source file, so the test reads this list and not the folder.
  list(TRANSFORM cubins REPLACE "cubin$" "txt\n" OUTPUT_VARIABLE reports)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/sm_${architecture}/reports ${reports})
  add_custom_target(reports_${architecture} DEPENDS ${cubins})
endforeach()

# The whole program, with a dry run that also prints the launches of the kernels that it chooses.
add_executable(glim_launches EXCLUDE_FROM_ALL dry_run.c print_launches.cu ${PROJECT_SOURCE_DIR}/src/cli/main.c)
target_compile_options(glim_launches PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options};${gencodes}>")
target_link_libraries(glim_launches PRIVATE glim_host glim_gpu)
set(wrapped dispatch_plan_call _Z13launch_kernelPKvRK12launch_shapeS0_PK10op_context __cudaRegisterFunction
            cudaGetDriverEntryPointByVersion)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(glim_launches PRIVATE ${wrapped})
