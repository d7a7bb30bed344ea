#include "stats_json.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool write_json(const char *path, const plugin_stats *stats, const cache_bytes *bytes) {
    FILE *json = fopen(path, "wbe");
    if (!json) return false;
    setvbuf(json, NULL, _IOFBF, 0); /* on a terminal, the program's lines must not come between */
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
    const bool written = !ferror(json);
    return fclose(json) == 0 && written;
}

bool is_replaceable(const char *path) {
    struct stat status;
    return lstat(path, &status) != 0 || S_ISREG(status.st_mode);
}

bool write_stats(const char *path, const plugin_stats *stats, const cache_bytes *bytes) {
    if (!is_replaceable(path)) return write_json(path, stats, bytes);
    char *temporary = format_text("%s.%d.part", path, getpid());
    const bool replaced = write_json(temporary, stats, bytes) && rename(temporary, path) == 0;
    const int cause = errno;
    if (!replaced) unlink(temporary);
    free(temporary);
    errno = cause;
    return replaced;
}

/* Whether the file is one that this wrote. */
static bool is_stats_file(const char *path) {
    char text[4096] = "";
    FILE *file = fopen(path, "re");
    if (!file) return false;
    const bool whole = fread(text, 1, sizeof text - 1, file) < sizeof text - 1;
    fclose(file);
    return whole && *text == '{' && strstr(text, "\n\t\"attention_nodes\":");
}

void check_stats_path(const char *path) {
    struct stat file, output;
    if (stat(path, &file)) return;
    if (S_ISDIR(file.st_mode)) fail_usage("--stats needs a file, and %s is a folder", path);
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        if (!is_replaceable(path) && !fstat(stream, &output) && file.st_dev == output.st_dev &&
            file.st_ino == output.st_ino)
            return;
    }
    if (S_ISREG(file.st_mode) && file.st_size && !is_stats_file(path))
        fail_usage("--stats would overwrite %s, which holds something else", path);
}
