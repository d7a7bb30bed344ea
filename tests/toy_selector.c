/* The selector that docs/architecture.md adds as an example: it reads every other page. */
#include "select/selector.h"

static void emit(const kvs_choice *choice, kvs_list *list) {
    uint64_t *masks = kvs_masks(list->pages, list->split, choice->head);
    for (int i = 0; i < list->count; i++) {
        const kvs_item *page = &list->pages->items[kvs_page_of(list, i)];
        masks[i] = page->position / KVS_PAGE % 2 ? 0 : page->rows;
    }
}

const kvs_selector kvs_select_toy = {.emit = emit};
