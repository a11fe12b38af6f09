# Sanitizers replace free() themselves.
if(NOT GLIM_SANITIZE AND NOT GLIM_SANITIZE_THREADS AND NOT GLIM_FUZZ)
  add_library(count_frees MODULE count_frees.c)
endif()
