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
  set_source_files_properties(${CMAKE_SOURCE_DIR}/tools/server/server-context.cpp
    ${CMAKE_SOURCE_DIR}/tools/server/server-common.cpp
    ${CMAKE_SOURCE_DIR}/tools/server/server-task.cpp TARGET_DIRECTORY server-context
    PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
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

# Their files instantiate the same templates, so one unit compiles several times as fast. Those left
# out have names that clash, which is known only of the pinned tree.
function(compile_together)
  set_target_properties(llama-common server-context
    PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  file(GLOB clashing common/jinja/*.cpp common/chat-tts-norm.cpp common/parsers/gemma4.cpp)
  set_source_files_properties(${clashing} TARGET_DIRECTORY llama-common
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
if("$ENV{LLAMA_DIR}" STREQUAL "")
  cmake_language(DEFER CALL compile_together)
endif()
