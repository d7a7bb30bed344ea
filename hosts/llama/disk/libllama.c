#include "disk/libllama.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>
#include <string.h>

#include "util/util.h"

static void *library_of(const void *code) {
    Dl_info found;
    return dladdr(code, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

void *libllama_find(const char *symbol, const void *caller) {
    void *found = dlsym(library_of((void *)kvskim_hosts_call), symbol);
    if (!found) found = kvskim_hosts_call(symbol, caller);
    if (!found || library_of(found) == library_of((void *)libllama_find))
        refuse("--cache-dir cannot run in this llama.cpp, which has no %s", symbol);
    return found;
}

/* Names from C++ have their length before them, and their parameters after. */
#define WATCHED                                                                                    \
    "?(_Z+([0-9]))llama_@(batch_ext_*|memory_*|state_*|set_*|get_*_ith*|decode*|process*)"
#define HARMLESS                                                                                   \
    "?(_Z+([0-9]))llama_@(batch_ext_@(init|select_*)|memory_@(can_shift|status_*|get_*|breakdown*" \
    ")|"                                                                                           \
    "set_@(abort_callback|n_threads|sampler|warmup|nextn_layer_offset|embeddings_nextn_rows))"

const char *libllama_unknown_call(void) {
    const char *names = NULL;
    size_t bytes = 0;
    struct link_map *library;
    dladdr1((void *)NEXT(llama_n_batch), &(Dl_info){0}, (void **)&library, RTLD_DL_LINKMAP);
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): glibc has made it an address
        if (entry->d_tag == DT_STRTAB) names = (const char *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_STRSZ) bytes = entry->d_un.d_val;
    }
    void *own = library_of((void *)libllama_find);
    for (const char *at = names; at && at < names + bytes; at += strlen(at) + 1) {
        if (strncmp(at, "_ZN", 3) != 0 && fnmatch(WATCHED, at, FNM_EXTMATCH) == 0 &&
            fnmatch(HARMLESS, at, FNM_EXTMATCH) != 0 && !dlsym(own, at))
            return at;
    }
    return NULL;
}
