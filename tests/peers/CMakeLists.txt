# The operations as a library that Python can call, which libglim keeps to itself.
if(GLIM_CUDA)
  add_library(glim_operations SHARED ${library_objects})
  target_link_libraries(glim_operations PRIVATE ${library_dependencies})
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: device_*; dispatcher_*; op_name; local: *; };\n")
  target_link_options(glim_operations PRIVATE -static-libstdc++ -static-libgcc
                      LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map,--gc-sections)
endif()
