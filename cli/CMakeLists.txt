# The program needs only the C library, so that pip can build it anywhere.
add_library(kvskim_exec STATIC
  cli.c exec/environment.c exec/exec.c exec/stats_json.c
  ../hosts/llama/util/stats.c)
target_include_directories(kvskim_exec PUBLIC .)
target_link_libraries(kvskim_exec PUBLIC kvskim_common plugin_headers m)

add_subdirectory(bench)
add_executable(kvskim_program main.c)
target_link_libraries(kvskim_program PRIVATE kvskim_exec kvskim_bench)
add_dependencies(kvskim_program ggml-kvskim ${kvskim_preloads})
set_target_properties(kvskim_program PROPERTIES OUTPUT_NAME kvskim INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS kvskim_program DESTINATION bin)
if(SKBUILD)
  return()
endif()

# `ask` and `eval` are the Python package's. Without pip, it lies here, beside a virtual environment.
set(commands lib/kvskim/commands)
set(package ${PROJECT_SOURCE_DIR}/python/kvskim)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${commands})
file(CREATE_LINK ${package} ${PROJECT_BINARY_DIR}/${commands}/kvskim SYMBOLIC)
configure_file(commands.py ${PROJECT_BINARY_DIR}/${commands}/__main__.py COPYONLY)
install(DIRECTORY ${package} DESTINATION ${commands} PATTERN __pycache__ EXCLUDE)
install(FILES commands.py DESTINATION ${commands} RENAME __main__.py)
install(FILES ../scripts/requirements/commands.txt DESTINATION ${commands} RENAME requirements.txt)

if(KVSKIM_LLAMA_SOURCE)
  # The server for those who have none. A backend that is loaded at run time has to lie beside it.
  file(CREATE_LINK ${KVSKIM_LLAMA_LIBRARIES} ${PROJECT_BINARY_DIR}/lib/kvskim/llama SYMBOLIC)
  install(DIRECTORY ${KVSKIM_LLAMA_LIBRARIES}/ DESTINATION lib/kvskim/llama USE_SOURCE_PERMISSIONS
    FILES_MATCHING REGEX "/(lib(llama|llama-common|llama-server[^/]*|mtmd|ggml[^/]*)\\.so[^/]*|llama-server)$")
  install(FILES ${KVSKIM_LLAMA_SOURCE}/LICENSE DESTINATION lib/kvskim/llama)
endif()
