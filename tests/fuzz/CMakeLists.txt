# With GLIM_FUZZ, which needs Clang for C, a libFuzzer program. Otherwise it only replays files.
add_executable(fuzz main.c cluster.c files.c network.c requests.c)
target_link_libraries(fuzz PRIVATE glim_core)
if(GLIM_FUZZ)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(TRANSFORM glim_folders PREPEND glim_ OUTPUT_VARIABLE folder_targets)
  foreach(target fuzz ${folder_targets})
    target_compile_options(${target} PRIVATE -g1 -O1 -fsanitize=fuzzer-no-link ${sanitizers})
  endforeach()
  # Debian installs only one Clang's OpenMP at a time, and the linter needs another's. GCC's header will do.
  execute_process(COMMAND gcc -print-file-name=include/omp.h OUTPUT_VARIABLE header OUTPUT_STRIP_TRAILING_WHITESPACE)
  configure_file(${header} openmp/omp.h COPYONLY)
  foreach(target ${folder_targets})
    target_compile_options(${target} PRIVATE -fno-openmp -isystem${CMAKE_CURRENT_BINARY_DIR}/openmp)
  endforeach()
  target_compile_definitions(fuzz PRIVATE GLIM_FUZZ)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/text/jinja/run.c TARGET_DIRECTORY glim_text
                              PROPERTIES COMPILE_DEFINITIONS SLOWDOWN=16)
  set_target_properties(fuzz PROPERTIES LINKER_LANGUAGE C LINK_OPTIONS "-fsanitize=fuzzer;${sanitizers}")
endif()
foreach(name alarm handshake_listener_next monotonic_seconds signal socket_connect socket_listen usleep) # see network.c
  target_link_options(fuzz PRIVATE LINKER:--wrap=${name})
endforeach()
