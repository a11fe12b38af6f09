find_library(CMOCKA cmocka REQUIRED)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

if(NOT GLIM_SANITIZE AND NOT GLIM_SANITIZE_THREADS AND NOT GLIM_FUZZ)
  include(link_order.cmake)
endif()

# Each FOLDER/test_NAME.c is the cmocka program test_FOLDER_NAME, which runs from the project's root.
# A folder with a CMakeLists.txt of its own adds whatever else it needs.
file(GLOB unit_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
foreach(source ${unit_tests})
  string(REGEX REPLACE "(.*)/test_(.*)\\.c" "test_\\1_\\2" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE glim_core ${CMOCKA})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

file(GLOB subprojects CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(subproject ${subprojects})
  get_filename_component(folder ${subproject} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
