add_executable(faulty_glim faulty_kernels.c ${PROJECT_SOURCE_DIR}/src/cli/main.c)
target_link_libraries(faulty_glim PRIVATE glim_core)
target_link_options(faulty_glim PRIVATE LINKER:--wrap=cpu_device_open)
