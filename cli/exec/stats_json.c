#include "stats_json.h"

#include <inttypes.h>
#include <string.h>

char *stats_json(const plugin_stats *stats, const cache_bytes *bytes) {
    char *text;
    size_t length;
    FILE *json = open_memstream(&text, &length);
    if (!json) fail("out of memory");
    fputs("{\n", json);
#define ADD_AS(name, count) fprintf(json, "\t\"" name "\": %" PRIu64 ",\n", (uint64_t)(count))
#define ADD(field) ADD_AS(#field, stats->field)
    ADD(bytes_read);
    ADD(bytes_dense);
    ADD(bytes_summarized);
    ADD_AS("bytes_resident", bytes->resident);
    ADD_AS("bytes_archived", bytes->archived);
    ADD_AS("bytes_index", bytes->index);
    ADD(prompt_tokens);
    ADD(decode_tokens);
    ADD(reused_tokens);
    ADD(bytes_stored);
    ADD(decode_steps);
    ADD(sparse_steps);
    ADD(prompt_queries);
    ADD(logits_rounded);
    ADD(logits_skipped);
    ADD(evictions);
    ADD(rows_recalled);
    ADD(attention_nodes);
    ADD(forwarded_nodes);
    ADD(weights_nodes);
    fprintf(json, "\t\"weights_seconds\": %.9f,\n", (double)stats->weights_nanoseconds * 1e-9);
    fprintf(json,
            "\t\"certified_bound\": %.17g,\n\t\"attention_seconds\": %.9f,\n\t\"fallbacks\": {",
            (double)stats->certified_bound, (double)stats->attention_nanoseconds * 1e-9);
    for (int i = 0, listed = 0; i < KVS_FALLBACK_SLOTS; i++) {
        if (stats->fallbacks[i])
            fprintf(json, "%s\"%s\": %" PRIu64, listed++ ? ", " : "", kvs_fallback_name(i),
                    (uint64_t)stats->fallbacks[i]);
    }
    fputs("}\n}\n", json);
    if (ferror(json) || fclose(json)) fail("out of memory");
    return text;
}

bool is_stats_file(const char *path) {
    char text[4096] = "";
    FILE *file = fopen(path, "re");
    if (!file) return false;
    const bool whole = fread(text, 1, sizeof text - 1, file) < sizeof text - 1;
    fclose(file);
    return whole && *text == '{' && strstr(text, "\n\t\"attention_nodes\":");
}
