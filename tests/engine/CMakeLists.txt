add_library(engine_fixtures OBJECT pretend_gpu.c replies.c)
foreach(name bench caching drafts requests steering steps)
  target_link_libraries(test_engine_${name} PRIVATE engine_fixtures)
endforeach()
