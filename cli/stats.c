#include "stats.h"

cJSON *stats_json(const plugin_stats *stats) {
    cJSON *object = cJSON_CreateObject();
#define ADD(field) cJSON_AddNumberToObject(object, #field, (double)stats->field)
    ADD(bytes_read);
    ADD(bytes_dense);
    ADD(bytes_resident);
    ADD(bytes_archived);
    ADD(bytes_index);
    ADD(decode_steps);
    ADD(sparse_steps);
    ADD(prompt_queries);
    ADD(evictions);
    ADD(rows_recalled);
    ADD(certified_bound);
    ADD(attention_nodes);
    ADD(forwarded_nodes);
#undef ADD
    cJSON *fallbacks = cJSON_AddObjectToObject(object, "fallbacks");
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++) {
        if (stats->fallbacks[i])
            cJSON_AddNumberToObject(fallbacks, kvs_fallback_name(i), (double)stats->fallbacks[i]);
    }
    return object;
}

void stats_restart(plugin_stats *stats) {
    stats->bytes_read = stats->bytes_dense = stats->bytes_summarized = 0;
    stats->decode_steps = stats->sparse_steps = stats->prompt_queries = stats->evictions = 0;
    stats->rows_recalled = stats->attention_nodes = stats->forwarded_nodes = 0;
    stats->certified_bound = 0;
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++) stats->fallbacks[i] = 0;
}
