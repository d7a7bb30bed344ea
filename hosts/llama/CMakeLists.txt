add_library(llama_headers INTERFACE)
target_include_directories(llama_headers SYSTEM INTERFACE
  ${KVSKIM_LLAMA_SOURCE}/include ${KVSKIM_LLAMA_SOURCE}/ggml/include)
target_include_directories(llama_headers INTERFACE .)
target_compile_definitions(llama_headers INTERFACE _GNU_SOURCE)
target_link_libraries(llama_headers INTERFACE kvskim)

add_library(llama_libraries INTERFACE)
target_link_libraries(llama_libraries INTERFACE llama_headers
  ${KVSKIM_LLAMA_LIBRARIES}/libllama.so ${KVSKIM_LLAMA_LIBRARIES}/libggml.so
  ${KVSKIM_LLAMA_LIBRARIES}/libggml-base.so)

add_executable(write_identity write_identity.c)
target_link_libraries(write_identity PRIVATE llama_libraries)
set_target_properties(write_identity PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
add_custom_command(OUTPUT built_for.h COMMAND write_identity > built_for.h DEPENDS write_identity)

# Not linked to ggml: its symbols must come from the host, whose identity the plug-in then checks.
add_library(ggml-kvskim MODULE
  archive.c attention.c backend.c buffer.c cache.c cells.c device.c eviction.c observed.c
  packing.c plan.c prompt_cache.c sequences.c settings.c shift.c stats.c
  ${CMAKE_CURRENT_BINARY_DIR}/built_for.h)
target_include_directories(ggml-kvskim PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(ggml-kvskim SYSTEM PRIVATE ${KVSKIM_LLAMA_SOURCE}/ggml/src)
target_link_libraries(ggml-kvskim PRIVATE llama_headers kvskim_common m)
set_target_properties(ggml-kvskim PROPERTIES INSTALL_RPATH $ORIGIN)

add_library(kvskim-attach MODULE attach.c signals.c)
target_link_libraries(kvskim-attach PRIVATE llama_headers ${CMAKE_DL_LIBS})
target_link_options(kvskim-attach PRIVATE LINKER:--as-needed)
set_target_properties(kvskim-attach PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/kvskim)

install(TARGETS ggml-kvskim DESTINATION lib)
install(TARGETS kvskim-attach DESTINATION lib/kvskim)
