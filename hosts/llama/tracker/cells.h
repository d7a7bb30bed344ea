/* What is known of each cell of a cache, and the pages that cells are grouped in. A cell is
 * llama.cpp's place for one token, and its slot is its number through all streams. */
#ifndef KVSKIM_CELLS_H
#define KVSKIM_CELLS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PAGE_CELLS = 64, SAVED_MARKS = 1 << 12, MOST_JUMPS = 128 };

typedef struct cell {
    uint64_t stamp;   /* rises with each write, and within a sequence from token to token */
    int32_t position; /* in its sequence, or -1 */
    int32_t page;     /* that last ended with it */
} cell;

/* A page is PAGE_CELLS consecutive tokens of a sequence, wherever they lie: one block of the view
 * that the library gets. Sequences that share those cells share the page, and its summaries. */
typedef struct page {
    uint64_t stamp; /* the clock when it was filled, or 0 if it is not full */
    uint64_t graph; /* that last used it */
} page;

typedef struct cell_table {
    cell *cells;
    int slots;
    uint64_t clock, graph;

    page *pages;
    int32_t *slot_map; /* [page_count][PAGE_CELLS] */
    int page_count, search;

    /* Saved state lists cells in the order that they lie in. Where that is not their tokens' order,
     * a hash of the row remembers its position for the restore. */
    struct saved_mark {
        uint32_t hash;
        int32_t position;
    } marks[SAVED_MARKS];
    int32_t last_position; /* that was saved or restored, or -1 between two of those */
    int jumps;             /* in the order of the cells that are being saved */
    bool restored;
} cell_table;

void cells_open(cell_table *self, int slots);
/* For this many sequences in one graph. Returns whether there are now more pages. */
bool cells_reserve_pages(cell_table *self, int sequences);
void cells_free(cell_table *self);
void cells_begin_graph(cell_table *self, const int64_t *slots, size_t count);
void cells_note_saved(cell_table *self, int slot, const uint8_t *row, size_t bytes);
/* A restored cell, whose position is that, or if it is -1, the next. */
void cells_note_placed(cell_table *self, int slot, int32_t position);
/* `source` is the slot that it is a copy of, or -1. The row may be NULL. */
void cells_note_restored(cell_table *self, int slot, int source, const uint8_t *row, size_t bytes);
/* Oldest first. */
void cells_sort(const cell_table *self, int32_t *slots, int count);
/* A page of these cells that lasts through this graph, or -1 if there is no room. *is_new tells
 * whether it is full, and its summaries are of other rows. */
int cells_page(cell_table *self, const int32_t *slots, int count, bool *is_new);

#endif
