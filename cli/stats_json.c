#include "stats_json.h"

cJSON *stats_json(const plugin_stats *stats, const cache_bytes *bytes) {
    cJSON *object = cJSON_CreateObject();
#define ADD(field) cJSON_AddNumberToObject(object, #field, (double)stats->field)
    ADD(bytes_read);
    ADD(bytes_dense);
    cJSON_AddNumberToObject(object, "bytes_resident", (double)bytes->resident);
    cJSON_AddNumberToObject(object, "bytes_archived", (double)bytes->archived);
    cJSON_AddNumberToObject(object, "bytes_index", (double)bytes->index);
    ADD(prompt_tokens);
    ADD(decode_tokens);
    ADD(decode_steps);
    ADD(sparse_steps);
    ADD(prompt_queries);
    ADD(logits_rounded);
    ADD(logits_skipped);
    ADD(evictions);
    ADD(rows_recalled);
    ADD(certified_bound);
    ADD(attention_nodes);
    ADD(forwarded_nodes);
#undef ADD
    cJSON_AddNumberToObject(object, "attention_seconds",
                            (double)stats->attention_nanoseconds * 1e-9);
    cJSON *fallbacks = cJSON_AddObjectToObject(object, "fallbacks");
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++) {
        if (stats->fallbacks[i])
            cJSON_AddNumberToObject(fallbacks, kvs_fallback_name(i), (double)stats->fallbacks[i]);
    }
    return object;
}

bool is_stats_file(const char *path) {
    char text[4096] = "";
    FILE *file = fopen(path, "re");
    if (!file) return false;
    cJSON *object = cJSON_ParseWithLength(text, fread(text, 1, sizeof text, file));
    fclose(file);
    const bool ours = member(object, "attention_nodes");
    cJSON_Delete(object);
    return ours;
}
