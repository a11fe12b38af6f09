add_executable(see see.c)
target_link_libraries(see PRIVATE glim_core)
