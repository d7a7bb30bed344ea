#include "runner.h"

#include <fnmatch.h>
#include <string.h>

#include "hash.h"

bool is_stock(const char *runner) { return strcmp(runner, "stock") == 0; }

/* A policy's folder can end the same way, but comes after a comma. */
bool is_cache_type(const char *runner) {
    return !strchr(runner, ',') && fnmatch("*" CACHE_SUFFIX, runner, 0) == 0;
}

bool has_own_scorer(const char *runner) {
    return strncmp(runner + strcspn(runner, ",:"), ": ", 2) == 0;
}

const char *policy_of(const char *runner) {
    if (has_own_scorer(runner)) return strchr(runner, ':') + 2;
    return is_stock(runner) || is_cache_type(runner) ? "dense" : runner;
}

uint64_t reading_key(const char *runner) {
    if (!is_cache_type(runner) && !describe_policy(policy_of(runner)).rounds_prefill) return 0;
    uint64_t hash = 0;
    for (const char *key = runner; key; key = strchr(key + 1, ',')) {
        /* These two change only decoding. */
        if (strncmp(key, ",gamma=", strlen(",gamma=")) != 0 &&
            strncmp(key, ",drafts=", strlen(",drafts=")) != 0)
            hash = hash_bytes(hash, key, 1 + strcspn(key + 1, ","));
    }
    return hash;
}
