add_executable(handover_speed handover_speed.c)
target_link_libraries(handover_speed PRIVATE glim_core)
target_link_options(test_cluster_one_shot PRIVATE
                    LINKER:--wrap=device_has_nvlink,--wrap=device_map_shared,--wrap=device_unshare)
