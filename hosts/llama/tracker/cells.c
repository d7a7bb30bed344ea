#include "cells.h"

#include <stdlib.h>
#include <string.h>

#include "kvskim.h"
#include "util/util.h"

void cells_open(cell_table *self, int slots) {
    enum { USUAL_SEQUENCES = 4 };
    self->slots = slots;
    self->cells = allocate_zeros(slots, sizeof *self->cells);
    cells_reserve_pages(self, USUAL_SEQUENCES);
}

bool cells_reserve_pages(cell_table *self, int sequences) {
    /* Each sequence may need a page at either end that is not full. */
    const int old = self->page_count, needed = self->slots / PAGE_CELLS + 1 + 2 * sequences;
    if (needed <= old) return false;
    const size_t count = self->page_count = needed + 2 * sequences; /* so that it seldom grows */
    self->pages = reallocate(self->pages, count, sizeof *self->pages);
    self->slot_map = reallocate(self->slot_map, count * PAGE_CELLS, sizeof *self->slot_map);
    memset(self->pages + old, 0, (count - old) * sizeof *self->pages);
    memset(self->slot_map + (size_t)old * PAGE_CELLS, 0,
           (count - old) * PAGE_CELLS * sizeof *self->slot_map);
    return true;
}

void cells_free(cell_table *self) {
    free(self->cells);
    free(self->pages);
    free(self->slot_map);
}

void cells_begin_graph(cell_table *self, const int64_t *slots, size_t count) {
    if (self->restored) self->clock += UINT32_MAX; /* past every restored cell's stamp */
    self->restored = false;
    self->last_position = -1;
    self->graph++;
    self->search = 0;
    for (size_t i = 0; i < count; i++)
        self->cells[slots[i]] = (cell){++self->clock, .position = -1};
}

static struct saved_mark *mark_of(cell_table *self, const uint8_t *row, size_t bytes,
                                  uint32_t *hash) {
    enum { ENOUGH_BYTES = 64 };
    uint64_t fnv = UINT64_C(0xCBF29CE484222325);
    for (size_t i = 0; i < bytes && i < ENOUGH_BYTES; i++)
        fnv = (fnv ^ row[i]) * UINT64_C(0x100000001B3);
    *hash = (uint32_t)(fnv >> 32) | SAVED_MARKS;
    return &self->marks[*hash % SAVED_MARKS];
}

void cells_note_saved(cell_table *self, int slot, const uint8_t *row, size_t bytes) {
    const int32_t position = self->cells[slot].position;
    uint32_t hash;
    struct saved_mark *mark = mark_of(self, row, bytes, &hash);
    if (self->last_position < 0) self->jumps = 0;
    if (self->jumps == MOST_JUMPS) return;
    if (position != ++self->last_position && position >= 0) {
        *mark = (struct saved_mark){hash, self->last_position = position};
        /* So many marks overwrite one another, and the cells' own order is then the better one. */
        if (++self->jumps == MOST_JUMPS) memset(self->marks, 0, sizeof self->marks);
    } else if (mark->hash == hash) {
        mark->position = self->last_position;
    }
}

void cells_note_placed(cell_table *self, int slot, int32_t position) {
    self->last_position = position >= 0 ? position : (self->last_position + 1) % KVS_MAX_LENGTH;
    self->cells[slot] = (cell){self->clock + 1 + self->last_position, self->last_position, 0};
    self->restored = true;
}

void cells_note_restored(cell_table *self, int slot, int source, const uint8_t *row, size_t bytes) {
    uint32_t hash = 0;
    int32_t known = source >= 0 ? self->cells[source].position : -1;
    if (source < 0 && row) {
        const struct saved_mark *mark = mark_of(self, row, bytes, &hash);
        if (mark->hash == hash) known = mark->position;
    }
    cells_note_placed(self, slot, known);
}

static int by_stamp(const void *a, const void *b, void *cells) {
    const uint64_t first = ((const cell *)cells)[*(const int32_t *)a].stamp;
    const uint64_t second = ((const cell *)cells)[*(const int32_t *)b].stamp;
    return (first > second) - (first < second);
}

void cells_sort(const cell_table *self, int32_t *slots, int count) {
    qsort_r(slots, count, sizeof *slots, by_stamp, self->cells);
}

static int32_t *slots_of(const cell_table *self, int number) {
    return self->slot_map + (size_t)number * PAGE_CELLS;
}

static bool holds(const cell_table *self, int number, const int32_t *slots) {
    bool written = false;
    for (int i = 0; i < PAGE_CELLS; i++)
        written |= self->cells[slots[i]].stamp > self->pages[number].stamp;
    return !written && !memcmp(slots_of(self, number), slots, PAGE_CELLS * sizeof *slots);
}

/* The first pass takes the lowest page that no sequence can want, so that the indexes stay small.
 * The second takes any that this graph does not use. */
static int free_page(cell_table *self) {
    for (; self->search < 2 * self->page_count; self->search++) {
        const int number = self->search % self->page_count;
        const page *old = &self->pages[number];
        const cell *last = &self->cells[slots_of(self, number)[PAGE_CELLS - 1]];
        const bool wanted = old->stamp && last->stamp <= old->stamp && last->page == number;
        if (old->graph != self->graph && (!wanted || self->search >= self->page_count))
            return number;
    }
    return -1;
}

int cells_page(cell_table *self, const int32_t *slots, int count, bool *is_new) {
    const bool full = count == PAGE_CELLS;
    int number = self->cells[slots[count - 1]].page;
    *is_new = full && !holds(self, number, slots);
    if (*is_new || !full) {
        number = free_page(self);
        if (number < 0) return -1;
        memcpy(slots_of(self, number), slots, count * sizeof *slots);
        self->pages[number].stamp = full ? self->clock : 0;
        if (full) self->cells[slots[count - 1]].page = number;
    }
    self->pages[number].graph = self->graph;
    return number;
}
