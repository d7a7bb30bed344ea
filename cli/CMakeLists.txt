# `kvskim exec` needs only the C library, so that pip can build it anywhere.
add_library(kvskim_exec STATIC
  cli.c exec/environment.c exec/exec.c files.c progress.c stats_json.c ../hosts/llama/util/stats.c)
target_include_directories(kvskim_exec PUBLIC .)
target_link_libraries(kvskim_exec PUBLIC kvskim_common plugin_headers m ${CMAKE_DL_LIBS})

add_subdirectory(bench)
add_executable(kvskim_program main.c)
target_link_libraries(kvskim_program PRIVATE kvskim_exec kvskim_bench)
add_dependencies(kvskim_program ggml-kvskim kvskim-attach kvskim-disk)
set_target_properties(kvskim_program PROPERTIES
  OUTPUT_NAME kvskim INSTALL_RPATH "$ORIGIN/../lib/kvskim/llama;$ORIGIN/../lib")
install(TARGETS kvskim_program DESTINATION bin)

# The part of an evaluation that is the same in every host.
if(KVSKIM_LLAMA_SOURCE)
  set(required REQUIRED)
endif()
find_library(CJSON_LIBRARY cjson ${required})
find_path(CJSON_INCLUDE cjson/cJSON.h ${required})
if(CJSON_LIBRARY AND CJSON_INCLUDE AND (KVSKIM_LLAMA_SOURCE OR SKBUILD))
  file(GLOB sources CONFIGURE_DEPENDS eval/*.c eval/report/*.c eval/run/*.c eval/tasks/*.c)
  add_library(kvskim_eval OBJECT hash.c json.c tokens.c ${sources})
  target_include_directories(kvskim_eval PUBLIC eval eval/report eval/run eval/tasks)
  target_include_directories(kvskim_eval SYSTEM PUBLIC ${CJSON_INCLUDE})
  target_link_libraries(kvskim_eval PUBLIC kvskim_exec ${CJSON_LIBRARY})
  set(prose ${CMAKE_CURRENT_SOURCE_DIR}/eval/tasks/frankenstein.txt)
  set_source_files_properties(eval/tasks/generators.c PROPERTIES
    COMPILE_DEFINITIONS "PROSE_FILE=\"${prose}\"" OBJECT_DEPENDS ${prose})

  # What kvskim.evaluate runs.
  add_executable(kvskim-evaluate eval/transformers/channel.c eval/transformers/session.c)
  target_link_libraries(kvskim-evaluate PRIVATE kvskim_eval)
  set_target_properties(kvskim-evaluate PROPERTIES
    INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON)
  if(SKBUILD)
    install(TARGETS kvskim-evaluate DESTINATION bin)
  endif()
endif()

if(NOT KVSKIM_LLAMA_SOURCE)
  target_compile_definitions(kvskim_program PRIVATE KVSKIM_ONLY_EXEC)
  return()
endif()

find_package(OpenMP REQUIRED COMPONENTS C)

add_library(llama_libraries INTERFACE)
target_include_directories(llama_libraries SYSTEM INTERFACE
  ${KVSKIM_LLAMA_SOURCE}/include ${KVSKIM_LLAMA_SOURCE}/ggml/include)
target_link_libraries(llama_libraries INTERFACE plugin_headers
  ${KVSKIM_LLAMA_LIBRARIES}/libllama.so ${KVSKIM_LLAMA_LIBRARIES}/libggml.so
  ${KVSKIM_LLAMA_LIBRARIES}/libggml-base.so)

# The other commands. They are a library so that tests can link them.
file(GLOB sources CONFIGURE_DEPENDS ask/*.c eval/llama/*.c)
add_library(kvskim_commands STATIC
  chat.c engine.c fingerprint.c state_file.c template.cpp ../hosts/llama/preload/transpose.c ${sources})
target_include_directories(kvskim_commands PUBLIC eval/llama)
target_include_directories(kvskim_commands SYSTEM PRIVATE
  ${KVSKIM_LLAMA_SOURCE} ${KVSKIM_LLAMA_SOURCE}/common ${KVSKIM_LLAMA_SOURCE}/vendor)
set_target_properties(kvskim_commands PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_link_libraries(kvskim_commands PUBLIC
  kvskim_eval llama_libraries ${KVSKIM_LLAMA_LIBRARIES}/libllama-common.so OpenMP::OpenMP_C)
target_link_libraries(kvskim_program PRIVATE kvskim_commands)

# The installed program gets its own copy of llama.cpp, so it needs no cache folder. A backend that
# is loaded at run time has to lie beside llama-server.
install(DIRECTORY ${KVSKIM_LLAMA_LIBRARIES}/ DESTINATION lib/kvskim/llama USE_SOURCE_PERMISSIONS
  FILES_MATCHING REGEX "/(lib(llama|llama-common|llama-server[^/]*|mtmd|ggml[^/]*)\\.so[^/]*|llama-server)$")
install(FILES ${KVSKIM_LLAMA_SOURCE}/LICENSE DESTINATION lib/kvskim/llama)
get_filename_component(cjson ${CJSON_LIBRARY} REALPATH)
install(FILES ${cjson} DESTINATION lib/kvskim/llama RENAME libcjson.so.1)
install(FILES /usr/share/doc/libcjson1/copyright DESTINATION lib/kvskim/llama RENAME LICENSE-cJSON OPTIONAL)
