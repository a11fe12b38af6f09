add_library(engine_fixtures OBJECT pretend_gpu.c replies.c)
foreach(name bench caching drafts requests simulation steering steps)
  target_link_libraries(test_engine_${name} PRIVATE engine_fixtures)
endforeach()

target_sources(test_engine_scheduler PRIVATE audit.c)
target_sources(test_engine_simulation PRIVATE audit.c pretend_courier.c)
target_link_options(test_engine_simulation PRIVATE LINKER:--wrap=scheduler_plan,--wrap=scheduler_complete)
