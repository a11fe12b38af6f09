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
option(GLIM_SLOW_KERNELS "Compile the CUDA kernels quickly and unoptimised, where none will run" OFF)
option(GLIM_WERROR "Treat warnings as errors" OFF)
set(GLIM_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "XGrammar's source package, to build without fetching it")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_ARCHITECTURES OFF) # cmake/cuda.cmake chooses them for each file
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
file(GLOB simd_sources CONFIGURE_DEPENDS src/ops/cpu/vector_*.c src/ops/cpu/gemv/*.c)
# Even a debug build optimises these. They rely on constant folding, and compile more slowly without it.
set_property(SOURCE ${simd_sources} PROPERTY COMPILE_OPTIONS -O2)
if(GLIM_SANITIZE)
  set(GLIM_CUDA OFF)
  set(CMAKE_C_FLAGS_RELEASE -O1) # -O2 takes longer to compile than it saves in the tests
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  file(GLOB cpu_kernels src/ops/cpu/*.c)
  set_property(SOURCE ${cpu_kernels} PROPERTY COMPILE_OPTIONS -O2)
  # The SIMD loops keep their address checks. The other checks would push their accumulators out of registers.
  set_property(SOURCE ${simd_sources} PROPERTY COMPILE_OPTIONS -O2 -fno-sanitize=undefined
                                                               -fno-sanitize-address-use-after-scope)
elseif(GLIM_SANITIZE_THREADS)
  set(GLIM_CUDA OFF)
  add_compile_options(-g1 -fsanitize=thread)
  add_link_options(-fsanitize=thread)
  # The SIMD loops touch only memory that the engine's thread owns, and would run many times slower.
  set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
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
find_static(EVENT_OPENSSL event_openssl)
find_static(JSON_C json-c)
find_static(PCRE2 pcre2-8)
find_static(UTF8PROC utf8proc)
find_static(YAML yaml)
find_static(SSL ssl)
find_static(CRYPTO crypto)
find_static(JPEG jpeg)
find_static(PNG png16)
find_static(MINIZIP minizip)
find_static(ZLIB z)
find_static(DEFLATE deflate) # for its CRC-32, which is several times as fast as zlib's
find_static(GIF gif)
find_static(WEBP webp)
find_static(WEBP_DEMUX webpdemux)
find_static(NANOPB protobuf-nanopb)
find_path(NANOPB_HEADERS pb_encode.h PATH_SUFFIXES nanopb REQUIRED)
find_path(MSGPACK_HEADERS msgpack.h REQUIRED) # its packer is all in the headers
# These libraries are opened on first use.
find_path(CURL_HEADERS curl/curl.h REQUIRED)
find_path(UCX_HEADERS ucp/api/ucp.h REQUIRED)
find_path(ZMQ_HEADERS zmq.h REQUIRED)
find_path(EDIT_HEADERS histedit.h REQUIRED)
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.a OUTPUT_VARIABLE GOMP
                OUTPUT_STRIP_TRAILING_WHITESPACE)

# XGrammar and the shim that hides it. Nothing else waits for it to be fetched and compiled.
set(xgrammar ${CMAKE_BINARY_DIR}/xgrammar)
file(STRINGS cmake/xgrammar.cmake xgrammar_version REGEX "^set\\(version ")
string(REGEX MATCH "[0-9.]+" xgrammar_version ${xgrammar_version})
file(GLOB xgrammar_patches CONFIGURE_DEPENDS cmake/xgrammar-patches/*.patch)
add_custom_command(
  OUTPUT ${xgrammar}/libxgrammar.a
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${xgrammar} -DCXX=${CMAKE_CXX_COMPILER} -DARCHIVE=${GLIM_XGRAMMAR_ARCHIVE}
          -P ${CMAKE_SOURCE_DIR}/cmake/xgrammar.cmake
  DEPENDS cmake/xgrammar.cmake ${xgrammar_patches}
  COMMENT "Getting XGrammar")
add_custom_target(xgrammar DEPENDS ${xgrammar}/libxgrammar.a)
add_library(glim_xgrammar STATIC src/text/grammar/xgrammar.cc)
add_dependencies(glim_xgrammar xgrammar)
target_compile_options(glim_xgrammar PRIVATE -Wall -Wextra -Wshadow)
target_include_directories(glim_xgrammar SYSTEM PRIVATE ${xgrammar}/include)
target_link_libraries(glim_xgrammar PRIVATE ${xgrammar}/libxgrammar.a)

set(system_libraries ${EVENT_OPENSSL} ${EVENT_EXTRA} ${EVENT_CORE} ${JSON_C} ${PCRE2} ${UTF8PROC} ${YAML} ${SSL}
                     ${CRYPTO} ${JPEG} ${PNG} ${MINIZIP} ${ZLIB} ${DEFLATE} ${GIF} ${WEBP_DEMUX} ${WEBP} ${NANOPB}
                     m dl pthread)
if(NOT GLIM_BRIEF)
  list(APPEND system_libraries glim_xgrammar)
endif()

include(cmake/folders.cmake)
if(GLIM_BRIEF)
  include(cmake/brief.cmake)
endif()

file(GLOB page_files CONFIGURE_DEPENDS src/server/page/*)
set_source_files_properties(src/server/page.c PROPERTIES OBJECT_DEPENDS "${page_files}"
                            COMPILE_OPTIONS -Wa,-I${CMAKE_SOURCE_DIR}/src/server/page)

# The commit is looked up now, for tools that read the sources without building, and again at each build.
set(commit_header ${CMAKE_BINARY_DIR}/generated/commit.h)
set(write_commit ${CMAKE_COMMAND} -DOUTPUT=${commit_header} -P ${CMAKE_SOURCE_DIR}/cmake/commit.cmake)
execute_process(COMMAND ${write_commit})
add_custom_target(glim_commit COMMAND ${write_commit} BYPRODUCTS ${commit_header} COMMENT "Naming the commit")
foreach(folder ${glim_folders})
  add_dependencies(glim_${folder} glim_commit)
endforeach()
set_property(SOURCE src/cli/bench/report.c src/cli/selftest.c src/cli/version.c src/cluster/rendezvous.c
                    src/server/service.c src/engine/worker/worker_tiers.c
             PROPERTY INCLUDE_DIRECTORIES ${CMAKE_BINARY_DIR}/generated)

# Each branch defines the library glim_gpu, and gpu_support to describe it.
file(GLOB no_gpu_sources CONFIGURE_DEPENDS src/ops/gpu/*.c)
if(GLIM_CUDA)
  include(cmake/cuda.cmake)
elseif(GLIM_ROCM)
  include(cmake/rocm.cmake)
else()
  set(gpu_support none)
  add_library(glim_gpu STATIC ${no_gpu_sources})
endif()

set_property(SOURCE src/cli/version.c PROPERTY COMPILE_DEFINITIONS GLIM_GPU_SUPPORT="${gpu_support}"
                                                                   GLIM_XGRAMMAR_VERSION="${xgrammar_version}")

# Tests link this archive, so that they take only what they use and can replace a file with a fake.
add_library(glim_core STATIC ${program_objects})
target_link_libraries(glim_core PUBLIC glim_gpu ${GOMP} ${system_libraries})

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
