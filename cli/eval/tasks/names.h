/* Seeded words and numbers for the tasks. */
#ifndef KVSKIM_NAMES_H
#define KVSKIM_NAMES_H

#include "cli.h"
#include "json.h"
#include "random.h"

typedef struct word {
    char text[64];
} word;

enum { DECK_SIZE = 64, PAIRS = DECK_SIZE * DECK_SIZE };

/* DECK_SIZE words in a seeded order. */
typedef struct deck {
    const char *words[DECK_SIZE];
} deck;

extern const deck adjectives, nouns, surnames, attributes;

deck shuffled(const deck *words, uint64_t *random);
/* Two words, and a different two for each number below PAIRS. Neighbouring numbers share none. */
word word_pair(const deck *first, const deck *second, int number, char between);

word random_number(uint64_t *random);
word random_uuid(uint64_t *random);
word random_letters(uint64_t *random, char first_letter, int count);

/* A JSON array of these words. */
cJSON *answers_of(const word *words, int count);

#endif
