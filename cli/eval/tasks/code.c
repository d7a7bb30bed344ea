/* What agents depend on: copying code exactly, and calling a tool that was defined long before. */
#include <stdlib.h>

#include "generators.h"
#include "names.h"

enum { COPIED_TOKENS = 256, COPIES = 6, TOOLS = 10 };

static void write_statement(FILE *out, uint64_t *random) {
    static const char *const variables[] = {"total", "count", "limit", "offset", "weight", "score"};
    enum { VARIABLES = sizeof variables / sizeof *variables };
    const char *a = variables[random_below(random, VARIABLES)];
    const char *b = variables[random_below(random, VARIABLES)];
    const char *field = attributes.words[random_below(random, DECK_SIZE)];
    const int number = 2 + random_below(random, 998);
    switch (random_below(random, 4)) {
    case 0: fprintf(out, "    %s = row[\"%s\"] * %d\n", a, field, number); break;
    case 1: fprintf(out, "    %s += max(%s, %d)\n", a, b, number); break;
    case 2:
        fprintf(out, "    if %s > %d:\n        %s = len(row[\"%s\"])\n", a, number, b, field);
        break;
    default: fprintf(out, "    log(\"%s\", %s // %d)\n", field, a, number);
    }
}

static char *function_body(uint64_t random, int statements) {
    char *body;
    FILE *out = open_text(&body, &(size_t){0});
    for (int i = 0; i < statements; i++) write_statement(out, &random);
    fputs("    return total", out);
    close_text(out);
    return body;
}

/* The fewest statements that make COPIED_TOKENS tokens from this seed. */
static int statements_needed(const engine *model, uint64_t seed) {
    int statements = 0;
    for (token_list tokens = {0}; tokens.count < COPIED_TOKENS; free(tokens.ids)) {
        char *body = function_body(seed, ++statements);
        tokens = (token_list){0};
        tokens_append_text(&tokens, model, body);
        free(body);
    }
    return statements;
}

/* The answer is the whole reply, lead included. */
static void ask_exactly(haystack *hay, task_id task, char *question, char *lead, const char *rest) {
    char *whole = format_text("%s%s", lead, rest);
    haystack_ask(hay, task, question, format_text("%s|%s", lead, rest),
                 cJSON_CreateStringArray((const char *[]){whole}, 1));
    free(whole);
    free(lead);
}

static void add_functions(haystack *hay) {
    const deck first = shuffled(&adjectives, &hay->random), second = shuffled(&nouns, &hay->random);
    const int asked = hay->length < 2048 ? 1 : haystack_share(hay, COPIES);
    for (int i = 0, statements = 0; i < asked || haystack_wants_filler(hay); i++) {
        const int key = i < asked ? i : asked + (i - asked) % (PAIRS - asked);
        const word name = word_pair(&first, &second, key, '_');
        const uint64_t seed = random_next(&hay->random);
        if (i < asked) statements = statements_needed(hay->model, seed);
        char *body = function_body(seed, statements);
        char *function = format_text("def %s(row):\n%s\n\n", name.text, body);
        if (i < asked) {
            haystack_plant(hay, 0, 1, function);
            ask_exactly(hay, TASK_COPY, format_text("Copy the function %s exactly.", name.text),
                        format_text("```python\ndef %s(row):\n", name.text), body);
        } else {
            fputs(function, hay->filler);
            free(function);
        }
        free(body);
    }
}

/* The parameter's name can be known only from the schema. */
static void add_tools(haystack *hay) {
    const deck places = shuffled(&nouns, &hay->random), kinds = shuffled(&attributes, &hay->random);
    fputs("You can call these tools:\n", hay->opening);
    for (int i = 0; i < haystack_share(hay, TOOLS); i++) {
        const char *place = places.words[i], *kind = kinds.words[i];
        const word suffix = random_letters(&hay->random, 'a', 2);
        const word value = random_number(&hay->random);
        fprintf(hay->opening,
                "{\"name\": \"open_%s\", \"parameters\": {\"%s_%s\": {\"type\": \"integer\"}}}\n",
                place, kind, suffix.text);
        char *rest = format_text("%s_%s\": %s}}", kind, suffix.text, value.text);
        ask_exactly(
            hay, TASK_TOOL_CALL,
            format_text("Call the tool open_%s, with its parameter set to %s. Reply in JSON.",
                        place, value.text),
            format_text("{\"name\": \"open_%s\", \"arguments\": {\"", place), rest);
        free(rest);
    }
}

void make_code(haystack *hay) {
    add_tools(hay);
    fputs("\nThis is a Python file:\n\n", hay->opening);
    add_functions(hay);
    haystack_close(hay, "\n\n");
}
