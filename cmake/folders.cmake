# One object library for each folder of src/, and one for the self-test. A folder may use only those before it in
# this list. tests/link_order.cmake has the linker check that.
set(glim_folders base text weights ops selftest state model cluster engine chat server cli)

foreach(folder ${glim_folders})
  if(folder STREQUAL selftest)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/ops/selftest/*.c)
  else()
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.c)
    list(FILTER sources EXCLUDE REGEX "/src/cli/main\\.c$|/src/ops/(gpu|selftest)/")
  endif()
  add_library(glim_${folder} OBJECT ${sources})
  target_include_directories(glim_${folder} SYSTEM PRIVATE ${CURL_HEADERS} ${UCX_HEADERS} ${ZMQ_HEADERS}
                                                           ${MSGPACK_HEADERS} ${NANOPB_HEADERS} ${EDIT_HEADERS})
  target_compile_options(glim_${folder} PRIVATE -fopenmp)
  list(APPEND program_objects $<TARGET_OBJECTS:glim_${folder}>)
  if(NOT folder MATCHES "^(selftest|cli)$")
    list(APPEND library_objects $<TARGET_OBJECTS:glim_${folder}>)
  endif()
endforeach()

# The whole program but for main() and a GPU back end. These are objects and not an archive, since nothing refers to
# the self-test's cases, which register themselves.
add_library(glim_host INTERFACE)
target_sources(glim_host INTERFACE ${program_objects})
target_link_libraries(glim_host INTERFACE ${GOMP} ${system_libraries})
