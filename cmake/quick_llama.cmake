# Included in llama.cpp's build when KVSKIM_QUICK_LLAMA is set. Its server, tools, common library
# and model loading are most of its compile time and little of a test's, and compile twice as fast
# unoptimised.
add_compile_options(
  "$<$<NOT:$<IN_LIST:$<TARGET_PROPERTY:NAME>,ggml-base$<SEMICOLON>ggml-cpu>>:-O0>")

# The files that work for each token or cache cell. An evaluation sends its prompt for each token.
function(optimise_decoding)
  set(files llama-batch llama-context llama-graph llama-hparams llama-kv-cache llama-kv-cache-iswa
    llama-memory-recurrent llama-sampler llama-vocab unicode)
  list(TRANSFORM files REPLACE ".+" "${CMAKE_SOURCE_DIR}/src/\\0.cpp")
  set_source_files_properties(${files} TARGET_DIRECTORY llama
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties(${CMAKE_SOURCE_DIR}/common/json.cpp TARGET_DIRECTORY llama-common
    PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endfunction()
cmake_language(DEFER CALL optimise_decoding)

# Parsing these again for each file takes a third of what is left.
function(precompile_standard_headers)
  foreach(target llama llama-common mtmd server-context)
    foreach(header algorithm chrono filesystem fstream functional map memory mutex optional regex set
        sstream string thread unordered_map variant vector)
      target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
    endforeach()
  endforeach()
endfunction()
cmake_language(DEFER CALL precompile_standard_headers)
