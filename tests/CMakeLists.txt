find_library(CMOCKA cmocka REQUIRED)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# Each ROOM/test_NAME.c is the cmocka program test_ROOM_NAME, run from the project's root.
# A room with a CMakeLists.txt of its own adds whatever else it needs.
file(GLOB unit_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
foreach(source ${unit_tests})
  string(REGEX REPLACE "(.*)/test_(.*)\\.c" "test_\\1_\\2" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE glim_core ${CMOCKA})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

file(GLOB rooms CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(room ${rooms})
  get_filename_component(folder ${room} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
