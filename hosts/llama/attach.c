/* Preloaded by `kvskim exec`. Many llama.cpp programs never read GGML_BACKEND_PATH, and the rest
 * carry on if the plug-in fails to load. This loads it before main, or ends the program. */
#include <stdio.h>
#include <stdlib.h>

#include "ggml-backend.h"
#include "link.h"

/* NULL in programs without ggml, such as a shell that starts the server. */
#pragma weak ggml_backend_load_all
#pragma weak ggml_backend_dev_by_name

__attribute__((constructor)) static void attach(void) {
    if (!ggml_backend_load_all || !ggml_backend_dev_by_name || !getenv("GGML_BACKEND_PATH")) return;
    ggml_backend_load_all();
    if (ggml_backend_dev_by_name(PLUGIN_DEVICE)) return;
    fputs("kvskim: this llama.cpp could not load the plug-in. Build it for this one with "
          "`make build LLAMA_DIR=PATH`.\n",
          stderr);
    _Exit(EXIT_FAILURE);
}
