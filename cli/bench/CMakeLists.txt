file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(kvskim_bench STATIC ${sources})
target_link_libraries(kvskim_bench PUBLIC kvskim_exec $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
# The peak is of fused multiply-adds, which ISO C mode would split in two.
set_source_files_properties(machine.c PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
