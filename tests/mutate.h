/* Seeded damage to a text, for the fuzzers. FUZZ_SCALE=100 runs a hundred times as many cases. */
#ifndef KVSKIM_TESTS_MUTATE_H
#define KVSKIM_TESTS_MUTATE_H

#include <stddef.h>
#include <stdint.h>

int fuzz_cases(int usual);
/* Changes, cuts and repeats bytes, and puts in `words`, which ends with NULL. The result may hold
 * zeros, and ends with one that is not counted in the length returned. */
size_t mutate(uint64_t *random, const char *text, const char *const *words, char *out,
              size_t capacity);

/* One change. Most fall among the first bytes, which say what the others are. */
void damage_record(uint64_t *random, uint8_t *bytes, size_t size);

#endif
