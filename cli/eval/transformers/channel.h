/* Calls into the Python process that holds the model; see kvskim/_transformers/evaluation.py.
 *
 * A call is a line of JSON on stdout, and its result a line of JSON on stdin. Logits follow that
 * line as raw floats. If Python fails, it closes stdin, and this program exits. */
#ifndef KVSKIM_CHANNEL_H
#define KVSKIM_CHANNEL_H

#include "tokens.h"

struct engine {
    token_list opening, closing, reply_ends;
    int vocabulary, context_limit;
};

/* Takes over the arguments, which end in NULL. The caller frees the result. */
cJSON *call_python(const char *method, cJSON *const *arguments);
#define CALL(method, ...) call_python(method, (cJSON *[]){__VA_ARGS__, NULL})
static inline cJSON *ids_json(const int32_t *ids, int count) {
    return count ? cJSON_CreateIntArray(ids, count) : cJSON_CreateArray();
}
void read_floats(float *out, size_t count);

engine engine_from_python(void);

#endif
