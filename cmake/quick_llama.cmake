# Included in llama.cpp's build when KVSKIM_QUICK_LLAMA is set. Its server, tools and common library
# are most of its compile time and little of a test's, and compile twice as fast unoptimised.
add_compile_options(
  "$<$<NOT:$<IN_LIST:$<TARGET_PROPERTY:NAME>,llama$<SEMICOLON>ggml-base$<SEMICOLON>ggml-cpu>>:-O0>")
