add_executable(dequantise dequantise.c)
target_link_libraries(dequantise PRIVATE glim_core)
