/* Binds to the ggml that loaded the plug-in, and checks its layouts before ggml calls ours. */
#include "ggml/host.h"

#include <dlfcn.h>
#include <string.h>

#include "util/util.h"

#define OLDEST_GGML "0.11.1"

#define DEFINE(result, name, ...) result (*(name))(__VA_ARGS__);
HOST_FUNCTIONS(DEFINE)

struct host host;
static const char *library = "this program";

void host_refuse(const char *cause) {
    refuse("cannot run in %s (ggml %s): %s. The plug-in needs llama.cpp's shared libraries, with "
           "ggml " OLDEST_GGML " or later and backend interface 2 or 3.",
           library, ggml_version ? ggml_version() : "of unknown version", cause);
}

/* Through the caller's own handle, since a program may have opened ggml privately. */
static void bind_functions(const void *caller) {
    Dl_info info;
    if (dladdr(caller, &info)) library = info.dli_fname;
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) handle = RTLD_DEFAULT; /* the caller is the program itself */
#define ENTRY(result, name, ...) {#name, (void **)&(name)},
    static const struct {
        const char *name;
        void **pointer;
    } functions[] = {HOST_FUNCTIONS(ENTRY)};
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        *functions[i].pointer = dlsym(handle, functions[i].name);
        if (!*functions[i].pointer)
            host_refuse(i ? "it lacks a function that the plug-in calls"
                          : "it is linked statically, or is very old");
    }
}

/* ggml does not tell how many it has, but these all come before its generic ones. */
static int op_named(const char *name) {
    enum { MOST_OPS = 256 };
    for (int op = 0; op < MOST_OPS && strcmp(ggml_op_name(op), "UNARY") != 0; op++) {
        if (strcmp(ggml_op_name(op), name) == 0) return op;
    }
    host_refuse("it lacks an operation that the plug-in knows by name");
}

static bool layouts_match(void) {
    enum { BYTES = 192 };
    ggml_buffer_type *type = ggml_backend_cpu_buffer_type();
    ggml_buffer *buffer = ggml_backend_buft_alloc_buffer(type, BYTES);
    ggml_backend *backend = ggml_backend_dev_init(host.cpu, NULL);
    if (!buffer || !backend) refuse("out of memory");
    const bool match = host.cpu->registry == ggml_backend_dev_backend_reg(host.cpu) &&
                       backend->device == host.cpu && fields_of(buffer)->type == type &&
                       fields_of(buffer)->bytes == BYTES;
    ggml_backend_free(backend);
    ggml_backend_buffer_free(buffer);
    return match;
}

void host_bind(const void *caller) {
    bind_functions(caller);
    if (strverscmp(ggml_version(), OLDEST_GGML) < 0) host_refuse("it is too old");
    host.cpu = ggml_backend_dev_by_type(GGML_DEVICE_CPU);
    if (!host.cpu) host_refuse("it has loaded no CPU backend");
    host.interface = ggml_backend_dev_backend_reg(host.cpu)->interface;
    if (host.interface != 2 && host.interface != 3) host_refuse("it has another backend interface");
    if (!layouts_match()) host_refuse("its backends are laid out in another way");
    host.stock_cpu = *host.cpu;
    host.ops.none = op_named("NONE");
    host.ops.concat = op_named("CONCAT");
    host.ops.reshape = op_named("RESHAPE");
    host.ops.view = op_named("VIEW");
    host.ops.permute = op_named("PERMUTE");
    host.ops.transpose = op_named("TRANSPOSE");
    host.ops.set_rows = op_named("SET_ROWS");
    host.ops.product = op_named("MUL_MAT");
    host.ops.expert_product = op_named("MUL_MAT_ID");
    host.ops.rope = op_named("ROPE");
    host.ops.attention = op_named("FLASH_ATTN_EXT");
}

bool host_has_gpu(void) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        const enum ggml_device_type type = ggml_backend_dev_type(ggml_backend_dev_get(i));
        if (type == GGML_DEVICE_GPU || type == GGML_DEVICE_IGPU) return true;
    }
    return false;
}

bool host_has_feature(const char *name) {
    typedef struct feature {
        const char *name, *value;
    } feature;
    const feature *(*list)(ggml_registry *) =
        ggml_backend_reg_get_proc_address(host.cpu->registry, "ggml_backend_get_features");
    const feature *each = list(host.cpu->registry);
    while (each->name && strcmp(each->name, name) != 0) each++;
    return each->name;
}

void host_set_threads(ggml_backend *backend, int threads) {
    void (*set)(ggml_backend *, int) =
        ggml_backend_reg_get_proc_address(backend->device->registry, SET_THREADS);
    set(backend, threads);
}

bool host_run_node(ggml_tensor *node) {
    ggml_backend *serial = host.stock_cpu.new_backend(host.cpu, NULL);
    ggml_context *arena = ggml_init((ggml_arena){ggml_graph_overhead_custom(1, false), NULL, true});
    if (!serial || !arena) refuse("out of memory");
    ggml_cgraph *graph = ggml_new_graph_custom(arena, 1, false);
    ggml_graph_add_node(graph, node);
    host_set_threads(serial, 1);
    const enum ggml_status status = serial->compute(serial, graph);
    ggml_free(arena);
    ggml_backend_free(serial);
    return status == GGML_STATUS_SUCCESS;
}
