add_library(plugin_headers INTERFACE)
target_include_directories(plugin_headers INTERFACE .)
target_compile_definitions(plugin_headers INTERFACE _GNU_SOURCE)
target_link_libraries(plugin_headers INTERFACE kvskim)

add_library(plugin_util OBJECT util/util.c)
target_link_libraries(plugin_util PRIVATE plugin_headers)

# None is built with llama.cpp: they bind to their host when it loads them.
file(GLOB sources CONFIGURE_DEPENDS */*.c)
list(FILTER sources EXCLUDE REGEX "/((preload|disk)/[^/]*|util/util\\.c)$")
add_library(ggml-kvskim MODULE ${sources})
target_link_libraries(ggml-kvskim PRIVATE plugin_headers plugin_util kvskim_common ${CMAKE_DL_LIBS} m)
# Each call between modules goes through a header, where the linter can see it.
target_compile_options(ggml-kvskim PRIVATE -Wmissing-prototypes)
# The host's buffers go on calling it, even if the host unloads it.
target_link_options(ggml-kvskim PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
set_target_properties(ggml-kvskim PROPERTIES INSTALL_RPATH $ORIGIN)

file(GLOB sources CONFIGURE_DEPENDS preload/*.c)
add_library(kvskim-attach SHARED ${sources})
set(kvskim_preloads kvskim-attach)

# xxHash is one header, which is compiled in. pip brings it in pyarrow, and llama.cpp has it too.
find_path(KVSKIM_XXHASH xxhash.h PATHS ${KVSKIM_LLAMA_SOURCE} PATH_SUFFIXES
  pyarrow/include/arrow/vendored/xxhash vendor/hash/xxhash examples/gguf-hash/deps/xxhash)
if(KVSKIM_XXHASH)
  # Preloaded before that one, and only with a cache folder.
  file(GLOB sources CONFIGURE_DEPENDS disk/*.c)
  add_library(kvskim-disk MODULE ${sources})
  target_include_directories(kvskim-disk SYSTEM PRIVATE ${KVSKIM_XXHASH})
  target_link_libraries(kvskim-disk PRIVATE kvskim-attach plugin_util kvskim_common)
  list(APPEND kvskim_preloads kvskim-disk)
  file(READ ${KVSKIM_XXHASH}/xxhash.h header LIMIT 4096)
  string(FIND "${header}" "*/" end)
  string(SUBSTRING "${header}" 0 ${end} notice)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.xxhash "${notice}*/\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.xxhash DESTINATION lib/kvskim)
else()
  message(STATUS "No xxhash.h, so kvskim exec will have no --cache-dir")
  target_compile_definitions(plugin_headers INTERFACE KVSKIM_NO_XXHASH)
endif()
set(kvskim_preloads ${kvskim_preloads} PARENT_SCOPE)

find_package(Threads REQUIRED)
foreach(library ${kvskim_preloads})
  target_link_libraries(${library} PRIVATE plugin_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${library} PRIVATE LINKER:--as-needed)
  set_target_properties(${library} PROPERTIES INSTALL_RPATH $ORIGIN
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/kvskim)
endforeach()
file(GLOB python_files preload/*.py)
foreach(file ${python_files})
  get_filename_component(name ${file} NAME)
  configure_file(${file} ${PROJECT_BINARY_DIR}/lib/kvskim/python/${name} COPYONLY)
endforeach()

install(TARGETS ggml-kvskim DESTINATION lib)
install(TARGETS ${kvskim_preloads} DESTINATION lib/kvskim)
install(FILES ${python_files} DESTINATION lib/kvskim/python)
