cmake_minimum_required(VERSION 3.22)
project(glim VERSION 0.1.0 LANGUAGES C CXX)

option(GLIM_CUDA "Build the CUDA back end, if nvcc is found" ON)
option(GLIM_ROCM "Build the back end for AMD's GPUs instead" OFF)
option(GLIM_TESTS "Build the tests" OFF)
option(GLIM_EMULATORS "With the tests, build the emulated GPUs" ON)
option(GLIM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(GLIM_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(GLIM_FUZZ "Build tests/fuzz with libFuzzer; see scripts/fuzz" OFF)
option(GLIM_BRIEF "Build only what a few cases under QEMU need; see scripts/test" OFF)
option(GLIM_WERROR "Treat warnings as errors" OFF)
set(GLIM_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "XGrammar's source package, to build without fetching it")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_C_FLAGS_RELEASE -O2)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON) # the program and libglim share their objects

include_directories(include src)
add_compile_definitions(_GNU_SOURCE GLIM_VERSION="${PROJECT_VERSION}")
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wstrict-prototypes>")
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fno-semantic-interposition>")
# A build must not depend on its folder.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
if(GLIM_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()
if(GLIM_SANITIZE)
  set(GLIM_CUDA OFF)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  # The vector loops keep the checks of their addresses. The others would push their sums out of registers.
  file(GLOB vector_loops src/ops/cpu/vector_*.c)
  set_property(SOURCE ${vector_loops} PROPERTY COMPILE_OPTIONS -fno-sanitize=undefined
                                                               -fno-sanitize-address-use-after-scope)
elseif(GLIM_SANITIZE_THREADS)
  set(GLIM_CUDA OFF)
  add_compile_options(-g1 -fsanitize=thread)
  add_link_options(-fsanitize=thread)
  # The vector loops touch only memory that the engine's thread owns, and would run many times slower.
  file(GLOB vector_loops src/ops/cpu/vector_*.c)
  set_property(SOURCE ${vector_loops} PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
else() # the sanitizers intercept exceptions, which takes the shared libraries
  add_link_options("$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-static-libstdc++;-static-libgcc;LINKER:--gc-sections>")
endif()

if(GLIM_ROCM)
  set(GLIM_CUDA OFF)
endif()
if(GLIM_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc: building the CPU back end alone")
    set(GLIM_CUDA OFF)
  endif()
endif()

# Small libraries are linked statically, so that the binary runs on a bare host.
function(find_static variable name)
  find_library(${variable} NAMES lib${name}.a REQUIRED)
endfunction()
find_static(EVENT_CORE event_core)
find_static(EVENT_EXTRA event_extra)
find_static(JSON_C json-c)
find_static(PCRE2 pcre2-8)
find_static(UTF8PROC utf8proc)
find_static(YAML yaml)
find_static(CRYPTO crypto)
find_static(JPEG jpeg)
find_static(PNG png16)
find_static(ZLIB z)
find_static(WEBP webp)
find_static(WEBP_DEMUX webpdemux)
# These two libraries are opened on first use.
find_path(CURL_HEADERS curl/curl.h REQUIRED)
find_path(UCX_HEADERS ucp/api/ucp.h REQUIRED)
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.a OUTPUT_VARIABLE GOMP
                OUTPUT_STRIP_TRAILING_WHITESPACE)

# XGrammar and the shim that hides it. Nothing else waits for it to be fetched and compiled.
set(xgrammar ${CMAKE_BINARY_DIR}/xgrammar)
file(STRINGS cmake/xgrammar.cmake xgrammar_version REGEX "^set\\(version ")
string(REGEX MATCH "[0-9.]+" xgrammar_version ${xgrammar_version})
add_custom_command(
  OUTPUT ${xgrammar}/libxgrammar.a
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${xgrammar} -DCXX=${CMAKE_CXX_COMPILER} -DARCHIVE=${GLIM_XGRAMMAR_ARCHIVE}
          -P ${CMAKE_SOURCE_DIR}/cmake/xgrammar.cmake
  DEPENDS cmake/xgrammar.cmake
  COMMENT "Getting XGrammar")
add_custom_target(xgrammar DEPENDS ${xgrammar}/libxgrammar.a)
add_library(glim_xgrammar STATIC src/text/grammar/xgrammar.cc)
add_dependencies(glim_xgrammar xgrammar)
target_compile_options(glim_xgrammar PRIVATE -Wall -Wextra -Wshadow)
target_include_directories(glim_xgrammar SYSTEM PRIVATE ${xgrammar}/include)
target_link_libraries(glim_xgrammar PRIVATE ${xgrammar}/libxgrammar.a)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER host_sources EXCLUDE REGEX "/src/cli/main\\.c$|/src/ops/gpu/")
add_library(glim_host OBJECT ${host_sources})
target_include_directories(glim_host SYSTEM PRIVATE ${CURL_HEADERS} ${UCX_HEADERS})
target_compile_options(glim_host PRIVATE -fopenmp)
target_link_libraries(glim_host PUBLIC ${EVENT_EXTRA} ${EVENT_CORE} ${JSON_C} ${PCRE2}
                                       ${UTF8PROC} ${YAML} ${CRYPTO} ${JPEG} ${PNG} ${ZLIB}
                                       ${WEBP_DEMUX} ${WEBP} ${GOMP} m dl pthread)
if(GLIM_BRIEF)
  include(cmake/brief.cmake)
else()
  target_link_libraries(glim_host INTERFACE glim_xgrammar)
endif()

file(GLOB page_files CONFIGURE_DEPENDS src/server/page/*)
set_source_files_properties(src/server/page.c PROPERTIES OBJECT_DEPENDS "${page_files}"
                            COMPILE_OPTIONS -Wa,-I${CMAKE_SOURCE_DIR}/src/server/page)

# The commit is looked up now, for tools that read the sources without building, and again at each build.
set(commit_header ${CMAKE_BINARY_DIR}/generated/commit.h)
set(write_commit ${CMAKE_COMMAND} -DOUTPUT=${commit_header} -P ${CMAKE_SOURCE_DIR}/cmake/commit.cmake)
execute_process(COMMAND ${write_commit})
add_custom_target(glim_commit COMMAND ${write_commit} BYPRODUCTS ${commit_header} COMMENT "Naming the commit")
add_dependencies(glim_host glim_commit)
set_property(SOURCE src/cli/bench_report.c src/cli/selftest.c src/cli/version.c src/cluster/muster.c
                    src/server/service.c
             PROPERTY INCLUDE_DIRECTORIES ${CMAKE_BINARY_DIR}/generated)

# Each defines glim_gpu, and gpu_support to describe it.
if(GLIM_CUDA)
  include(cmake/cuda.cmake)
elseif(GLIM_ROCM)
  include(cmake/rocm.cmake)
else()
  set(gpu_support none)
  add_library(glim_gpu STATIC src/ops/gpu/absent.c src/ops/gpu/no_limits.c)
endif()

set_property(SOURCE src/cli/version.c PROPERTY COMPILE_DEFINITIONS GLIM_GPU_SUPPORT="${gpu_support}"
                                                                   GLIM_XGRAMMAR_VERSION="${xgrammar_version}")

add_library(glim_core STATIC)
target_link_libraries(glim_core PUBLIC glim_host glim_gpu)

# From the objects, since nothing refers to the self-test's cases, which register themselves.
add_executable(glim src/cli/main.c)
target_link_libraries(glim PRIVATE glim_host glim_gpu)

if(NOT GLIM_SANITIZE AND NOT GLIM_SANITIZE_THREADS)
  include(cmake/install.cmake)
  include(cmake/plugin.cmake)
endif()

if(GLIM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
