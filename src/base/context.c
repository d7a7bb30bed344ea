/* Error messages, and the structs that callers pass with their size. */
#include "base/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

kvs_status kvs_fail(kvs_context *context, kvs_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->error, sizeof context->error, format, arguments);
    va_end(arguments);
    return status;
}

static kvs_status read_size(kvs_context *context, const char *name, const void *given,
                            size_t *size) {
    enum { LARGEST_STRUCT = 4096 };
    if (!given) return kvs_fail(context, KVS_ERR_ARGUMENT, "%s is NULL", name);
    memcpy(size, given, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST_STRUCT)
        return kvs_fail(context, KVS_ERR_ARGUMENT, "set %s.size to the struct's sizeof", name);
    return KVS_OK;
}

kvs_status kvs_copy_sized(kvs_context *context, const char *name, const void *given, void *copy,
                          size_t size) {
    size_t given_size = 0;
    const kvs_status status = read_size(context, name, given, &given_size);
    if (status) return status;
    for (size_t i = size; i < given_size; i++) {
        if (((const uint8_t *)given)[i])
            return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                            "%s sets fields that kvskim " KVS_VERSION " does not have", name);
    }
    memset(copy, 0, size);
    memcpy(copy, given, given_size < size ? given_size : size);
    return KVS_OK;
}

kvs_status kvs_return_sized(kvs_context *context, const char *name, const void *result, size_t size,
                            void *given) {
    size_t given_size = 0;
    const kvs_status status = read_size(context, name, given, &given_size);
    if (status) return status;
    memset(given, 0, given_size);
    memcpy(given, result, given_size < size ? given_size : size);
    memcpy(given, &given_size, sizeof given_size);
    return KVS_OK;
}

void kvs_list_append(char *list, size_t capacity, const char *item) {
    const size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? ", " : "", item);
}
