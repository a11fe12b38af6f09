# Puts XGrammar's static library and headers in OUTPUT:
#
#     cmake -DOUTPUT=folder -DCXX=g++ [-DARCHIVE=xgrammar-VERSION.tar.gz] -P xgrammar.cmake
#
# Compiling it takes minutes, so the result is kept in the user's cache folder, where all builds share it.
# Without ARCHIVE, pip fetches the source package from whichever index it is configured to use.
cmake_minimum_required(VERSION 3.22)

set(version 0.2.9)
set(sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
set(flags -std=c++17 -O1 -w -fPIC -ffunction-sections -DNDEBUG -DXGRAMMAR_ENABLE_CPPTRACE=0
          -DXGRAMMAR_ENABLE_INTERNAL_CHECK=0 -DXGRAMMAR_LOG_CUSTOMIZE=1)
# XGrammar cannot be interrupted, so its operators new and delete become the shim's, which keep a budget.
set(renames --redefine-sym _Znwm=xgrammar_allocate --redefine-sym _ZdlPvm=xgrammar_deallocate)

# glim's changes to XGrammar. Each file opens with its reason.
file(GLOB patches ${CMAKE_CURRENT_LIST_DIR}/xgrammar-patches/*.patch)

function(fetch_source work)
  if(NOT ARCHIVE)
    find_program(python NAMES python3 python REQUIRED)
    file(WRITE ${work}/requirement.txt "xgrammar==${version} --hash=sha256:${sha256}\n")
    execute_process(COMMAND ${python} -m pip download --quiet --disable-pip-version-check --no-deps
                            --no-binary xgrammar --dest ${work} --requirement ${work}/requirement.txt
                    RESULT_VARIABLE failure)
    if(failure)
      message(FATAL_ERROR "pip could not fetch xgrammar ${version}. To build without pip or a network, get "
                          "xgrammar-${version}.tar.gz and name it with -DGLIM_XGRAMMAR_ARCHIVE=PATH.")
    endif()
    set(ARCHIVE ${work}/xgrammar-${version}.tar.gz)
  endif()
  file(SHA256 ${ARCHIVE} found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${ARCHIVE} is not xgrammar ${version}: its SHA-256 is ${found}, not ${sha256}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${ARCHIVE} DESTINATION ${work})
endfunction()

function(apply_patches source)
  find_program(patch_program patch REQUIRED)
  foreach(patch ${patches})
    execute_process(COMMAND ${patch_program} --strip=1 --fuzz=0 --forward --batch --silent --input=${patch}
                    WORKING_DIRECTORY ${source} RESULT_VARIABLE failure)
    if(failure)
      message(FATAL_ERROR "${patch} does not apply to XGrammar ${version}. Update the patch, or delete it if "
                          "XGrammar now has the change.")
    endif()
  endforeach()
endfunction()

# Each source file spends most of its time on the same headers and templates, so they are joined into two
# units of about equal cost. Two of the converters define the same private name, and must stay apart.
function(compile_library source)
  file(GLOB front RELATIVE ${source} ${source}/cpp/*_converter.cc ${source}/cpp/structural_tag.cc
       ${source}/cpp/grammar.cc ${source}/cpp/grammar_parser.cc ${source}/cpp/grammar_printer.cc)
  file(GLOB back RELATIVE ${source} ${source}/cpp/*.cc ${source}/cpp/converter_ext/*.cc ${source}/cpp/support/*.cc)
  list(REMOVE_ITEM back ${front})
  foreach(unit front back)
    list(TRANSFORM ${unit} REPLACE ".+" "#include \"\\0\"\n")
    file(WRITE ${source}/${unit}.cc ${${unit}})
  endforeach()
  # The commands of one call run side by side.
  set(compile ${CXX} ${flags} -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include -c)
  execute_process(COMMAND ${compile} front.cc COMMAND ${compile} back.cc WORKING_DIRECTORY ${source}
                  COMMAND_ERROR_IS_FATAL ANY)
  foreach(tool ar objcopy) # those of the compiler's target
    execute_process(COMMAND ${CXX} -print-prog-name=${tool} OUTPUT_VARIABLE ${tool} OUTPUT_STRIP_TRAILING_WHITESPACE)
  endforeach()
  execute_process(COMMAND ${ar} rcs libxgrammar.a front.o back.o WORKING_DIRECTORY ${source} COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${objcopy} ${renames} ${source}/libxgrammar.a COMMAND_ERROR_IS_FATAL ANY)
endfunction()

if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(cache $ENV{XDG_CACHE_HOME}/glim)
elseif(IS_DIRECTORY "$ENV{HOME}")
  set(cache $ENV{HOME}/.cache/glim)
else()
  set(cache ${OUTPUT}/cache)
endif()
execute_process(COMMAND ${CXX} -dumpfullversion -dumpversion OUTPUT_VARIABLE compiler COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${CXX} -dumpmachine OUTPUT_VARIABLE machine)
foreach(patch ${patches})
  file(SHA256 ${patch} patch_hash)
  list(APPEND patch_hashes ${patch_hash})
endforeach()
string(SHA256 recipe "${sha256} ${flags} ${renames} ${patch_hashes} ${compiler} ${machine}")
string(SUBSTRING ${recipe} 0 12 recipe)
set(kept ${cache}/xgrammar-${version}-${recipe})

file(LOCK ${kept}.lock)
if(NOT EXISTS ${kept})
  message(STATUS "Building XGrammar ${version}, once, in ${kept}")
  set(work ${kept}.work)
  set(source ${work}/xgrammar-${version})
  file(REMOVE_RECURSE ${work})
  fetch_source(${work})
  apply_patches(${source})
  compile_library(${source})
  file(COPY ${source}/libxgrammar.a ${source}/include ${source}/3rdparty/dlpack/include ${source}/LICENSE
            ${source}/NOTICE DESTINATION ${work}/done)
  file(RENAME ${work}/done ${kept})
  file(REMOVE_RECURSE ${work})
endif()
file(COPY ${kept}/ DESTINATION ${OUTPUT})
file(TOUCH ${OUTPUT}/libxgrammar.a)
