# Links each folder of src/ with only the folders that it may use, so that a reference to a higher one fails the build.
file(CONFIGURE OUTPUT link_order/main.c CONTENT "int main(void) { return 0; }\n")
add_library(link_order_main OBJECT ${CMAKE_CURRENT_BINARY_DIR}/link_order/main.c)
add_library(link_order_no_gpu STATIC ${no_gpu_sources})

set(objects "")
foreach(folder ${glim_folders})
  list(APPEND objects $<TARGET_OBJECTS:glim_${folder}>)
  add_executable(link_order_${folder} ${objects})
  target_link_libraries(link_order_${folder} PRIVATE link_order_main link_order_no_gpu ${GOMP} ${system_libraries})
  target_link_options(link_order_${folder} PRIVATE -s LINKER:--no-gc-sections) # or unused code would go unchecked
  set_target_properties(link_order_${folder} PROPERTIES RUNTIME_OUTPUT_DIRECTORY link_order)
  list(APPEND link_order_targets link_order_${folder})
endforeach()
add_custom_target(link_order DEPENDS ${link_order_targets})
