# Included in llama.cpp's build when KVSKIM_QUICK_LLAMA is set. Its server, tools and common library
# are most of its compile time and little of a test's, and compile twice as fast unoptimised.
add_compile_options(
  "$<$<NOT:$<IN_LIST:$<TARGET_PROPERTY:NAME>,llama$<SEMICOLON>ggml-base$<SEMICOLON>ggml-cpu>>:-O0>")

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
