/* Tasks that ask for a value by its key. */
#include <stdlib.h>

#include "generators.h"
#include "names.h"

static void ask_value(haystack *hay, task_id task, const char *subject, word value) {
    haystack_ask(hay, task, format_text("What is the %s?", subject),
                 format_text("The %s is| %s", subject, value.text), answers_of(&value, 1));
}

static void plant_value(haystack *hay, const char *subject, word value) {
    haystack_plant(hay, 0, 1, format_text("The %s is %s. ", subject, value.text));
}

/* Each is the only sentence about its place and its kind of number. */
void plant_needles(haystack *hay, task_id task, int numbers, int uuids) {
    const deck places = shuffled(&nouns, &hay->random), kinds = shuffled(&attributes, &hay->random);
    numbers = haystack_share(hay, numbers);
    for (int i = 0; i < numbers + haystack_share(hay, uuids); i++) {
        const bool uuid = i >= numbers;
        const word value = uuid ? random_uuid(&hay->random) : random_number(&hay->random);
        word subject;
        snprintf(subject.text, sizeof subject.text, "%s %s of the %s", kinds.words[i],
                 uuid ? "UUID" : "number", places.words[i]);
        plant_value(hay, subject.text, value);
        ask_value(hay, uuid ? TASK_NEEDLE_UUID : task, subject.text, value);
    }
}

/* These differ only in the name. */
void plant_keys(haystack *hay) {
    enum { KEYS = 24, KEYS_PER_PAIR = 6 };
    const deck names = shuffled(&surnames, &hay->random);
    word values[KEYS];
    for (int i = 0; i < haystack_share(hay, KEYS); i++) {
        word subject;
        snprintf(subject.text, sizeof subject.text, "secret code of %s", names.words[i]);
        values[i] = random_number(&hay->random);
        plant_value(hay, subject.text, values[i]);
        ask_value(hay, TASK_MULTI_KEY, subject.text, values[i]);
        if (i % KEYS_PER_PAIR != 1) continue;
        const char *first = names.words[i - 1], *second = names.words[i];
        haystack_ask(hay, TASK_MULTI_QUERY,
                     format_text("What are the secret codes of %s and %s?", first, second),
                     format_text("The secret code of %s is| %s and the secret code of %s is %s",
                                 first, values[i - 1].text, second, values[i].text),
                     answers_of(&values[i - 1], 2));
    }
}

void plant_values(haystack *hay) {
    enum { VALUES = 2 };
    static const char *const kinds[] = {"winning lottery", "lost luggage", "stolen banknote"};
    for (int i = 0; i < haystack_share(hay, sizeof kinds / sizeof *kinds); i++) {
        word values[VALUES];
        for (int j = 0; j < VALUES; j++) {
            values[j] = random_number(&hay->random);
            haystack_plant(hay, j, VALUES,
                           format_text("One of the %s numbers is %s. ", kinds[i], values[j].text));
        }
        haystack_ask(hay, TASK_MULTI_VALUE, format_text("What are the two %s numbers?", kinds[i]),
                     format_text("The two %s numbers are| %s and %s", kinds[i], values[0].text,
                                 values[1].text),
                     answers_of(values, VALUES));
    }
}

/* The reply has to name each link on the way to the number. */
void plant_variables(haystack *hay) {
    enum { CHAINS = 6, LINKS = 3, LETTERS = 4 };
    for (int i = 0; i < haystack_share(hay, CHAINS); i++) {
        word chain[LINKS + 1] = {random_number(&hay->random)};
        for (int j = 1; j <= LINKS; j++) {
            chain[j] = random_letters(&hay->random, 'A', LETTERS);
            haystack_plant(hay, j - 1, LINKS,
                           format_text("VAR %s = %s. ", chain[j].text, chain[j - 1].text));
        }
        haystack_ask(hay, TASK_VARIABLES,
                     format_text("Follow the assignments from VAR %s until you reach a number.",
                                 chain[3].text),
                     format_text("VAR %s =| %s. VAR %s = %s. VAR %s = %s", chain[3].text,
                                 chain[2].text, chain[2].text, chain[1].text, chain[1].text,
                                 chain[0].text),
                     answers_of(chain, LINKS));
    }
}

/* Nothing but look-alikes: the filler's keys are made of the same words as those asked for. */
void make_records(haystack *hay) {
    enum { NUMBERS = 56, UUIDS = 8, RECORDS_PER_UUID = 8 };
    const deck first = shuffled(&adjectives, &hay->random), second = shuffled(&nouns, &hay->random);
    const int numbers = haystack_share(hay, NUMBERS), asked = numbers + haystack_share(hay, UUIDS);
    fputs("Below is a list of codes. Remember them.\n\n", hay->opening);
    for (int i = 0; i < asked || haystack_wants_filler(hay); i++) {
        const int key = i < asked ? i : asked + random_below(&hay->random, PAIRS - asked);
        const bool uuid = i < asked ? i >= numbers : i % RECORDS_PER_UUID == 0;
        const word value = uuid ? random_uuid(&hay->random) : random_number(&hay->random);
        char *subject = format_text("%s of the %s", uuid ? "UUID" : "code",
                                    word_pair(&first, &second, key, ' ').text);
        char *record = format_text("The %s is %s.\n", subject, value.text);
        if (i < asked) {
            haystack_plant(hay, 0, 1, record);
            ask_value(hay, uuid ? TASK_RECORDS_UUID : TASK_RECORDS, subject, value);
        } else {
            fputs(record, hay->filler);
            free(record);
        }
        free(subject);
    }
    haystack_close(hay, "\n");
}
