find_library(CJSON_LIBRARY cjson REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)

# All but main, so that tests can link it.
file(GLOB sources CONFIGURE_DEPENDS */*.c */*/*.c)
add_library(kvskim_commands STATIC
  chat.c cli.c engine.c files.c progress.c stats_json.c template.cpp ../hosts/llama/stats.c ${sources})
target_include_directories(kvskim_commands PUBLIC . eval/report eval/run eval/tasks)
target_include_directories(kvskim_commands SYSTEM PRIVATE
  ${KVSKIM_LLAMA_SOURCE} ${KVSKIM_LLAMA_SOURCE}/common ${KVSKIM_LLAMA_SOURCE}/vendor)
set_target_properties(kvskim_commands PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_link_libraries(kvskim_commands PUBLIC
  kvskim_common llama_libraries ${KVSKIM_LLAMA_LIBRARIES}/libllama-common.so ${CJSON_LIBRARY} OpenMP::OpenMP_C m)
set(prose ${CMAKE_CURRENT_SOURCE_DIR}/eval/tasks/frankenstein.txt)
set_source_files_properties(eval/tasks/generators.c PROPERTIES
  COMPILE_DEFINITIONS "PROSE_FILE=\"${prose}\"" OBJECT_DEPENDS ${prose})

add_executable(kvskim_program main.c)
target_link_libraries(kvskim_program PRIVATE kvskim_commands)
add_dependencies(kvskim_program ggml-kvskim kvskim-attach)
set_target_properties(kvskim_program PROPERTIES
  OUTPUT_NAME kvskim INSTALL_RPATH "$ORIGIN/../lib/kvskim/llama;$ORIGIN/../lib")
# The peak is of fused multiply-adds, which ISO C mode would split in two.
set_source_files_properties(bench/machine.c PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")

# The installed program gets its own copy of llama.cpp's libraries, so it needs no cache folder.
install(TARGETS kvskim_program DESTINATION bin)
install(DIRECTORY ${KVSKIM_LLAMA_LIBRARIES}/ DESTINATION lib/kvskim/llama
  FILES_MATCHING PATTERN "libllama.so*" PATTERN "libllama-common.so*" PATTERN "libggml*.so*")
