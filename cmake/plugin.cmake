# The vLLM plugin: its library, and the target `plugin`, which puts a wheel in dist/.
add_library(glim_bridge MODULE plugin/bridge.c ${library_objects})
target_link_libraries(glim_bridge PRIVATE ${library_dependencies})
file(CONFIGURE OUTPUT bridge.map CONTENT "{ global: bridge_*; local: *; };\n")
target_link_options(glim_bridge PRIVATE -s -static-libstdc++ -static-libgcc
                    LINKER:--version-script=${CMAKE_BINARY_DIR}/bridge.map,--gc-sections,--no-undefined)
if(NOT GLIM_TESTS)
  set_target_properties(glim_bridge PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# setuptools writes beside the sources, so it gets a copy of them.
set(staged ${CMAKE_BINARY_DIR}/wheel)
add_custom_target(
  plugin
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${staged}
  COMMAND ${CMAKE_COMMAND} -E copy_directory plugin ${staged}
  COMMAND ${CMAKE_COMMAND} -E copy LICENSE ${staged}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:glim_bridge> ${staged}/glim_vllm
  COMMAND python3 -m pip wheel --quiet --no-deps --wheel-dir ${CMAKE_BINARY_DIR}/dist
          --config-settings=--build-option=--plat-name=linux_${CMAKE_SYSTEM_PROCESSOR} ${staged}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  DEPENDS glim_bridge
  VERBATIM)
