add_library(engine_fixtures OBJECT fake_gpu.c replies.c)
foreach(name bench caching drafts graphs requests simulation logits_processor steps)
  target_link_libraries(test_engine_${name} PRIVATE engine_fixtures)
endforeach()

target_sources(test_engine_fairness PRIVATE audit.c)
target_sources(test_engine_scheduler PRIVATE audit.c toy_model.c)
target_sources(test_engine_simulation PRIVATE audit.c fake_kv_connector.c fake_pipeline.c)
target_link_options(test_engine_simulation PRIVATE LINKER:--wrap=scheduler_plan,--wrap=scheduler_complete,--wrap=kv_offloader_submit
  LINKER:--wrap=executor_has_reply,--wrap=nccl_make_id,--wrap=nccl_join)
target_link_options(test_engine_graphs PRIVATE LINKER:--wrap=model_run_before_piece)
