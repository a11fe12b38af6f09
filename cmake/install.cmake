# libglim, and everything that `cmake --install` puts under a prefix. Nothing installed names that prefix.
set(CMAKE_INSTALL_LIBDIR lib)
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The linker drops what the exported functions do not reach, the server included. Structs in glim.h grow
# with minor versions, so those are part of the soname.
add_library(glim_shared SHARED ${library_objects})
set(soversion ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(glim_shared PROPERTIES OUTPUT_NAME glim VERSION ${PROJECT_VERSION} SOVERSION ${soversion}
                                             EXPORT_NAME glim)
target_include_directories(glim_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set(library_dependencies glim_gpu ${system_libraries} gomp) # libgomp.a cannot go into a shared library
target_link_libraries(glim_shared PRIVATE ${library_dependencies})
file(CONFIGURE OUTPUT libglim.map CONTENT "{ global: glim_*; local: *; };\n")
target_link_options(glim_shared PRIVATE -static-libstdc++ -static-libgcc
                    LINKER:--version-script=${CMAKE_BINARY_DIR}/libglim.map,--gc-sections,--no-undefined)

install(TARGETS glim)
install(TARGETS glim_shared EXPORT glim)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT glim NAMESPACE glim:: FILE glimConfig.cmake DESTINATION lib/cmake/glim)
write_basic_package_version_file(glimConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_BINARY_DIR}/glimConfigVersion.cmake DESTINATION lib/cmake/glim)
configure_file(packaging/glim.pc.in glim.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/glim.pc DESTINATION lib/pkgconfig)

install(FILES README.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)
install(DIRECTORY tiny/tiny-flash DESTINATION ${CMAKE_INSTALL_DATADIR}/glim PATTERN expected.json EXCLUDE)

# The program writes these from its table of options. A cross build needs CMAKE_CROSSCOMPILING_EMULATOR.
function(install_manual format path)
  install(CODE "
    set(file \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_DATADIR}/${path}\")
    get_filename_component(folder \"\${file}\" DIRECTORY)
    file(MAKE_DIRECTORY \"\${folder}\")
    execute_process(COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR} \"$<TARGET_FILE:glim>\" manual ${format}
                    OUTPUT_FILE \"\${file}\" COMMAND_ERROR_IS_FATAL ANY)")
endfunction()
install_manual(man man/man1/glim.1)
install_manual(bash bash-completion/completions/glim)
install_manual(zsh zsh/vendor-completions/_glim)
install_manual(fish fish/vendor_completions.d/glim.fish)
