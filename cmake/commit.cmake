# Writes OUTPUT, a header that names the commit being built. It is left alone while that stays the same.
cmake_minimum_required(VERSION 3.22)
execute_process(COMMAND git --git-dir=.git describe --always --dirty --abbrev=12
                WORKING_DIRECTORY ${CMAKE_CURRENT_LIST_DIR}/..
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "#define GLIM_COMMIT \"@commit@\"\n")
