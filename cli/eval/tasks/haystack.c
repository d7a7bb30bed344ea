#include "haystack.h"

#include <stdlib.h>
#include <string.h>

#include "random.h"

enum { DEPTHS = 1 << 20 };

void haystack_open(haystack *self, const engine *model, eval_context *context, int length,
                   uint64_t seed) {
    *self = (haystack){.model = model, .context = context, .length = length, .random = seed};
    self->opening = open_text(&self->opening_text, &self->opening_bytes);
    self->filler = open_text(&self->filler_text, &self->filler_bytes);
}

bool haystack_wants_filler(const haystack *self) {
    return ftell(self->filler) < (long)self->length * FILLER_BYTES_PER_TOKEN;
}

int haystack_share(const haystack *self, int most) {
    enum { AMPLE_TOKENS = 4096 };
    return self->length >= AMPLE_TOKENS ? most : (most * self->length - 1) / AMPLE_TOKENS + 1;
}

void haystack_plant(haystack *self, int part, int parts, char *text) {
    const int depth = part * (DEPTHS / parts) + random_below(&self->random, DEPTHS / parts);
    self->planted = reallocate(self->planted, self->planted_count + 1, sizeof *self->planted);
    int at = self->planted_count++;
    for (; at && self->planted[at - 1].depth > depth; at--)
        self->planted[at] = self->planted[at - 1];
    self->planted[at].depth = depth;
    self->planted[at].text = text;
}

void haystack_ask(haystack *self, task_id task, char *question, char *reply, cJSON *answers) {
    context_add_case(self->context, self->model, task, question, reply, answers);
    free(question);
    free(reply);
}

const char *next_boundary(const char *text, const char *separator) {
    enum { NEAR_BYTES = 4096 };
    const char *found = memmem(text, strnlen(text, NEAR_BYTES), separator, strlen(separator));
    if (found) return found + strlen(separator);
    while ((*text & 0xC0) == 0x80) text++;
    return text;
}

/* Returns how many tokens the context takes with about this much of the filler. */
static int assemble(const haystack *self, size_t filler_bytes, const char *separator) {
    char *text;
    size_t bytes;
    FILE *out = open_text(&text, &bytes);
    fputs(self->opening_text, out);
    const char *end = self->filler_text + self->filler_bytes;
    const char *start = next_boundary(end - filler_bytes, separator), *written = start;
    for (int i = 0; i < self->planted_count; i++) {
        const char *at = start + (end - start) * self->planted[i].depth / DEPTHS;
        const char *place = at <= written ? written : next_boundary(at, separator);
        fprintf(out, "%.*s%s", (int)(place - written), written, self->planted[i].text);
        written = place;
    }
    fputs(written, out);
    close_text(out);
    while (bytes && strchr(" \n", text[bytes - 1])) text[--bytes] = '\0';

    token_list *tokens = &self->context->tokens;
    tokens->count = 0;
    tokens_append_opening(tokens, self->model);
    tokens_append_text(tokens, self->model, text);
    free(text);
    return tokens->count;
}

void haystack_close(haystack *self, const char *separator) {
    close_text(self->opening);
    close_text(self->filler);
    const int room = self->length - context_reserve(self->context);
    const int bare = assemble(self, 0, separator);
    if (bare > room)
        fail("the %s tasks do not fit in %d tokens of this model; use a larger --length",
             self->context->kind, self->length);
    size_t bytes = self->filler_bytes;
    for (int count, margin = 4; (count = assemble(self, bytes, separator)) > room; margin *= 2)
        bytes = room - bare > margin ? bytes * (room - bare - margin) / (count - bare) : 0;

    for (int i = 0; i < self->planted_count; i++) free(self->planted[i].text);
    free(self->planted);
    free(self->opening_text);
    free(self->filler_text);
}
