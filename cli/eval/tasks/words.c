/* Tasks that need the whole context: which words of a kind come up most. */
#include "generators.h"
#include "names.h"

enum { KINDS = 8, WORDS = 8, COMMON = 2, MOST_REPEATS = 16 };

static const struct {
    const char *name, *words[WORDS];
} kinds[KINDS] = {
    {"animals", {"tiger", "rabbit", "horse", "camel", "otter", "zebra", "wolf", "goat"}},
    {"fruits", {"apple", "mango", "cherry", "lemon", "peach", "grape", "melon", "banana"}},
    {"metals", {"iron", "copper", "zinc", "nickel", "tin", "cobalt", "platinum", "titanium"}},
    {"countries", {"Peru", "Kenya", "Norway", "Japan", "Canada", "Egypt", "Poland", "Nepal"}},
    {"instruments", {"piano", "violin", "flute", "drum", "harp", "guitar", "trumpet", "cello"}},
    {"trees", {"oak", "pine", "birch", "maple", "willow", "cedar", "elm", "spruce"}},
    {"sports", {"tennis", "rugby", "golf", "hockey", "boxing", "cricket", "rowing", "skiing"}},
    {"planets", {"Mercury", "Venus", "Earth", "Mars", "Jupiter", "Saturn", "Uranus", "Neptune"}}};

/* Common words stand level above the rest. Frequent ones fall away by rank. */
static int repeats(bool common, int rank) {
    if (common) return rank < COMMON ? MOST_REPEATS / 2 : 1;
    return rank < 4 ? MOST_REPEATS >> rank : 1;
}

static void ask_words(haystack *hay, bool common, const char *kind, const char *const *ranked) {
    cJSON *answers = cJSON_CreateStringArray(ranked, common ? COMMON : 1);
    if (common) {
        haystack_ask(hay, TASK_COMMON_WORDS,
                     format_text("Which two %s are repeated most in the list?", kind),
                     format_text("The two %s that are repeated most are \"|%s\" and \"%s", kind,
                                 ranked[0], ranked[1]),
                     answers);
    } else {
        haystack_ask(
            hay, TASK_FREQUENT_WORDS,
            format_text("Which of the %s is repeated most in the list?", kind),
            format_text("Of the %s, the one that is repeated most is \"|%s", kind, ranked[0]),
            answers);
    }
}

/* Each line holds the same words in another order, so the ranks hold wherever the list is cut. */
void make_words(haystack *hay) {
    const void *line[KINDS * WORDS * MOST_REPEATS];
    int count = 0;
    for (int kind = 0; kind < haystack_share(hay, KINDS); kind++) {
        const char *ranked[WORDS];
        for (int i = 0; i < WORDS; i++) ranked[i] = kinds[kind].words[i];
        random_shuffle(&hay->random, (const void **)ranked, WORDS);
        for (int rank = 0; rank < WORDS; rank++) {
            for (int i = 0; i < repeats(kind % 2, rank); i++) line[count++] = ranked[rank];
        }
        ask_words(hay, kind % 2, kinds[kind].name, ranked);
    }
    fputs("Below is a list of words, with some facts among them. Remember both.\n\n", hay->opening);
    while (haystack_wants_filler(hay)) {
        random_shuffle(&hay->random, line, count);
        for (int i = 0; i < count; i++)
            fprintf(hay->filler, "%s%s", (const char *)line[i], i + 1 < count ? " " : ". ");
    }
    plant_needles(hay, TASK_NEEDLE_NOISE, 32, 2);
    haystack_close(hay, ". ");
}
