#include "mutate.h"

#include <stdlib.h>
#include <string.h>

#include "random.h"

int fuzz_cases(int usual) {
    const char *scale = getenv("FUZZ_SCALE");
    return usual * (scale ? (int)strtol(scale, NULL, 10) : 1);
}

size_t mutate(uint64_t *random, const char *text, const char *const *words, char *out,
              size_t capacity) {
    int word_count = 1;
    while (words[word_count]) word_count++;
    const size_t original = strlen(text);
    size_t length = original;
    memcpy(out, text, length + 1);
    for (int changes = 1 + random_below(random, 3); changes; changes--) {
        const char byte = (char)random_next(random);
        const int kind = random_below(random, 8);
        const char *added = kind == 0   ? &byte
                            : kind == 1 ? text + random_below(random, (int)original)
                                        : words[random_below(random, word_count)];
        const size_t bytes = kind == 0 ? 1 : kind == 2 ? 0 : strlen(added);
        const int copies = random_below(random, 40) ? 1 : random_below(random, 2000);
        size_t at =
            random_below(random, 4) ? (size_t)random_below(random, (int)length + 1) : length;
        if (random_below(random, 2)) at += strcspn(out + at, ",=");
        const size_t wanted_cut = random_below(random, 2) ? 0 : random_below(random, 12);
        const size_t cut = wanted_cut < length - at ? wanted_cut : length - at;
        if (length + bytes * copies >= capacity) continue;
        memmove(out + at + bytes * copies, out + at + cut, length - at - cut + 1);
        for (size_t i = 0; i < copies * bytes; i++) out[at + i] = added[i % bytes];
        length += bytes * copies - cut;
    }
    return length;
}

void damage_record(uint64_t *random, uint8_t *bytes, size_t size) {
    static const int32_t numbers[] = {0, 1, -1, 3, 63, 64, 65, 1024, 4097, INT32_MAX, INT32_MIN};
    const size_t reaches[] = {160, 160, 2400, size};
    const size_t reach = reaches[random_below(random, 4)];
    const size_t at = random_next(random) % (reach < size ? reach : size);
    if (random_below(random, 2) && at + 4 <= size) {
        memcpy(bytes + at / 4 * 4, &numbers[random_below(random, 11)], 4);
    } else {
        bytes[at] ^= 1 << random_below(random, 8);
    }
}
