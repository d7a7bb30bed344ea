#include "tokens.h"

#include <string.h>

void tokens_append(token_list *list, const int32_t *ids, int count) {
    list->ids = reallocate(list->ids, (size_t)list->count + count, sizeof *ids);
    if (count) memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count += count;
}

int tokens_in_common(const token_list *a, const token_list *b) {
    int count = 0;
    while (count < a->count && count < b->count && a->ids[count] == b->ids[count]) count++;
    return count;
}

void refuse_endless_text(const engine *model, const char *text, const char *name) {
    enum { PIECE_BYTES = 1 << 16, CONTINUATION = 0x80, CONTINUATION_MASK = 0xC0 };
    /* A cut between pieces adds a token or two, which this margin covers. */
    const long most = context_limit(model) * 3L / 2;
    size_t left = strlen(text);
    if (left < 4 * (size_t)most) return; /* it takes little longer than one that fits */
    for (long count = 0; left > PIECE_BYTES;) {
        int bytes = PIECE_BYTES;
        while ((text[bytes] & CONTINUATION_MASK) == CONTINUATION) bytes--;
        char *piece = format_text("%.*s", bytes, text);
        token_list tokens = {0};
        tokens_append_text(&tokens, model, piece);
        free(tokens.ids);
        free(piece);
        if ((count += tokens.count) > most)
            fail("%s would take over %ld tokens, and the model's context holds %d", name, most,
                 context_limit(model));
        text += bytes;
        left -= bytes;
    }
}
