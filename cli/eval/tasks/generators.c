/* The order of the contexts, and the two that are only a place for needles. */
#include "generators.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"
#include "random.h"

__asm__(".pushsection .rodata\n"
        "built_in_prose: .incbin \"" PROSE_FILE "\"\n"
        ".byte 0\n"
        ".popsection");
extern const char built_in_prose[];

enum {
    SCORED_TOKENS = 512,
    SCORED_BYTES = SCORED_TOKENS * FILLER_BYTES_PER_TOKEN,
    LEAST_PROSE_BYTES = 2 * SCORED_BYTES
};

static const char instruction[] = "Some facts are hidden in the text below. Remember them.\n\n";

/* The filler leads up to a passage that is scored. A short text comes round again in the filler,
 * but the passage never does, or the model could copy it. */
static void make_prose(haystack *hay, const char *prose) {
    const int latest = (int)strlen(prose) - SCORED_BYTES;
    const char *start = next_boundary(prose + random_below(&hay->random, latest), " ");
    if (start > prose && start[-1] == ' ') start--;
    const char *end = next_boundary(start + strnlen(start, SCORED_BYTES), "");
    end = next_boundary(end, " ");
    char *passage = format_text("%.*s", (int)(end - start), start);
    token_list *continuation = &hay->context->continuation;
    tokens_append_text(continuation, hay->model, passage);
    free(passage);
    const int scored = haystack_share(hay, SCORED_TOKENS);
    if (continuation->count > scored) continuation->count = scored + 1;

    fputs(instruction, hay->opening);
    while (haystack_wants_filler(hay))
        fprintf(hay->filler, "%s\n%.*s", end, (int)(start - prose), prose);
    plant_needles(hay, TASK_NEEDLE_PROSE, 24, 3);
    plant_keys(hay);
    plant_values(hay);
    haystack_close(hay, ". ");
}

static void make_noise(haystack *hay) {
    fputs(instruction, hay->opening);
    while (haystack_wants_filler(hay))
        fputs("The tide comes in. The tide goes out. A gull sits on the wall. Nothing is new. ",
              hay->filler);
    plant_needles(hay, TASK_NEEDLE_NOISE, 32, 4);
    plant_keys(hay);
    plant_variables(hay);
    haystack_close(hay, ". ");
}

uint64_t context_seed(const suite_options *options, int number) {
    return random_next(&(uint64_t){(uint64_t)options->seed << 32 | (uint32_t)number});
}

void generate_contexts(suite *built, const engine *model, const suite_options *options) {
    static const struct {
        const char *name;
        void (*make)(haystack *hay);
    } kinds[CONTEXTS_PER_ROUND] = {{"prose", NULL},       {"records", make_records},
                                   {"noise", make_noise}, {"code", make_code},
                                   {"prose", NULL},       {"words", make_words}};

    char *own = options->text_path ? read_text(options->text_path) : NULL;
    if (own && strlen(own) < LEAST_PROSE_BYTES)
        fail("%s has %zu bytes, and --text needs at least %d", options->text_path, strlen(own),
             LEAST_PROSE_BYTES);
    for (int i = 0; i < options->contexts; i++) {
        const int kind = i % CONTEXTS_PER_ROUND;
        haystack hay;
        haystack_open(&hay, model, suite_add_context(built, kinds[kind].name), options->length,
                      context_seed(options, i));
        if (kinds[kind].make) {
            kinds[kind].make(&hay);
        } else {
            make_prose(&hay, own ? own : built_in_prose);
        }
    }
    free(own);
}
