find_library(CJSON_LIBRARY cjson REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)

add_executable(kvskim_program
  ask.c ask_report.c bench.c bench_cache.c chat.c cli.c engine.c exec.c files.c machine.c main.c
  progress.c stats.c transpose.c)
target_link_libraries(kvskim_program PRIVATE llama_libraries ${CJSON_LIBRARY} OpenMP::OpenMP_C m)
add_dependencies(kvskim_program ggml-kvskim kvskim-attach)
set_target_properties(kvskim_program PROPERTIES
  OUTPUT_NAME kvskim INSTALL_RPATH "$ORIGIN/../lib/kvskim/llama;$ORIGIN/../lib")
# The peak is of fused multiply-adds, which ISO C mode would split in two.
set_source_files_properties(machine.c PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")

# The installed program gets its own copy of llama.cpp's libraries, so it needs no cache folder.
install(TARGETS kvskim_program DESTINATION bin)
install(DIRECTORY ${KVSKIM_LLAMA_LIBRARIES}/ DESTINATION lib/kvskim/llama
  FILES_MATCHING PATTERN "libllama.so*" PATTERN "libggml*.so*")
