/* Preloaded by `kvskim exec`, to see that attention really goes through the plug-in.
 *
 * Many llama.cpp programs never read GGML_BACKEND_PATH, and the rest carry on if the plug-in fails
 * to load, so this loads it before main. It also stands in front of the calls that load a model and
 * make a context, and those by which llama-server fills its prompt cache. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "controls.h"
#include "llama.h"

/* NULL in programs without llama.cpp, such as a shell that starts the server. */
#pragma weak ggml_backend_load_all
#pragma weak ggml_backend_reg_by_name
#pragma weak ggml_backend_reg_get_proc_address
#pragma weak llama_get_memory
#pragma weak llama_memory_seq_rm
#pragma weak llama_model_is_recurrent

#define EXPORTED __attribute__((visibility("default")))
#define ORIGINAL(function) ((__typeof__(&(function)))original(#function))

static const plugin_controls *plugin;
/* The model that was loaded last, unless that was a trial without weights, as --fit makes. */
static _Atomic(const struct llama_model *) loaded;

__attribute__((constructor)) static void attach(void) {
    if (!ggml_backend_load_all || !getenv("GGML_BACKEND_PATH")) return;
    ggml_backend_load_all();
    ggml_backend_reg_t registry = ggml_backend_reg_by_name(PLUGIN_DEVICE);
    if (!registry) {
        fputs("kvskim: this llama.cpp could not load the plug-in. Build it for this one with "
              "`make build LLAMA_DIR=PATH`.\n",
              stderr);
        _Exit(EXIT_FAILURE);
    }
    plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
}

static void *original(const char *name) {
    void *function = dlsym(RTLD_NEXT, name);
    /* RTLD_NEXT does not search a libllama that came with a module opened by dlopen. */
    return function ? function : dlsym(dlopen("libllama.so.0", RTLD_LAZY | RTLD_NOLOAD), name);
}

/* -ngl, -sm and -nkvo share things out among GPUs, and the plug-in loads only where there is none.
 * Here they would just take layers and their cache from our device, which is the same CPU. */
static struct llama_model_params with_all_layers(struct llama_model_params parameters) {
    if (!plugin) return parameters;
    parameters.n_gpu_layers = -1;
    parameters.split_mode = LLAMA_SPLIT_MODE_LAYER;
    return parameters;
}

static struct llama_model *note_loaded(struct llama_model *model, bool trial) {
    loaded = trial ? NULL : model;
    return model;
}

EXPORTED struct llama_model *llama_model_load_from_file(const char *path_model,
                                                        struct llama_model_params params) {
    return note_loaded(ORIGINAL(llama_model_load_from_file)(path_model, with_all_layers(params)),
                       params.no_alloc);
}

EXPORTED struct llama_model *llama_model_load_from_splits(const char **paths, size_t n_paths,
                                                          struct llama_model_params params) {
    return note_loaded(
        ORIGINAL(llama_model_load_from_splits)(paths, n_paths, with_all_layers(params)),
        params.no_alloc);
}

static const char *bypass_cause(const struct llama_model *model,
                                const struct llama_context_params *parameters, bool has_device) {
    if (llama_model_is_recurrent(model)) return "the model is recurrent, and has no attention";
    if (!has_device) return "--device leaves out " PLUGIN_DEVICE "; drop that option";
    if (parameters->flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED)
        return "flash attention is off; drop `-fa off`";
    return "llama.cpp does not use flash attention for this model";
}

/* Making a context plans its graphs, and that offers their attention to our device. */
EXPORTED struct llama_context *llama_init_from_model(struct llama_model *model,
                                                     struct llama_context_params params) {
    if (!plugin) return ORIGINAL(llama_init_from_model)(model, params);
    const uint64_t backends = plugin->backends, claims = plugin->attention_claims;
    params.offload_kqv = true;
    struct llama_context *context = ORIGINAL(llama_init_from_model)(model, params);
    if (!context || model != loaded || plugin->attention_claims != claims) return context;

    /* A later model, such as one that drafts, may do without us. */
    fprintf(stderr, "kvskim: attention %s pass through the plug-in: %s\n",
            claims ? "of one model does not" : "cannot",
            bypass_cause(model, &params, plugin->backends != backends));
    if (!claims) _Exit(EXIT_FAILURE);
    return context;
}

/* ---- The prompt cache ---- */

/* llama-server keeps such state in its memory alone. Another program may write it to a file, which
 * must have llama.cpp's format. */
static bool is_for_prompt_cache(llama_state_seq_flags flags) {
    return plugin && !flags && strcmp(program_invocation_short_name, "llama-server") == 0;
}

static size_t get_state(const host_state *self, uint8_t *bytes, size_t count) {
    return ORIGINAL(llama_state_seq_get_data_ext)(self->context, bytes, count, self->sequence, 0);
}

static size_t set_state(const host_state *self, uint8_t *bytes, size_t count) {
    return ORIGINAL(llama_state_seq_set_data_ext)(self->context, bytes, count, self->sequence, 0);
}

EXPORTED size_t llama_state_seq_get_size_ext(struct llama_context *ctx, llama_seq_id seq_id,
                                             llama_state_seq_flags flags) {
    const size_t full = ORIGINAL(llama_state_seq_get_size_ext)(ctx, seq_id, flags);
    if (!is_for_prompt_cache(flags)) return full;
    return plugin->save(&(host_state){get_state, ctx, seq_id}, full, NULL, 0);
}

EXPORTED size_t llama_state_seq_get_data_ext(struct llama_context *ctx, uint8_t *dst, size_t size,
                                             llama_seq_id seq_id, llama_state_seq_flags flags) {
    if (!is_for_prompt_cache(flags))
        return ORIGINAL(llama_state_seq_get_data_ext)(ctx, dst, size, seq_id, flags);
    return plugin->save(&(host_state){get_state, ctx, seq_id},
                        ORIGINAL(llama_state_seq_get_size_ext)(ctx, seq_id, flags), dst, size);
}

EXPORTED size_t llama_state_seq_set_data_ext(struct llama_context *ctx, const uint8_t *src,
                                             size_t size, llama_seq_id dest_seq_id,
                                             llama_state_seq_flags flags) {
    if (!is_for_prompt_cache(flags))
        return ORIGINAL(llama_state_seq_set_data_ext)(ctx, src, size, dest_seq_id, flags);
    const size_t read = plugin->restore(&(host_state){set_state, ctx, dest_seq_id}, src, size);
    if (!read) llama_memory_seq_rm(llama_get_memory(ctx), dest_seq_id, -1, -1);
    return read;
}
