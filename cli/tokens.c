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
