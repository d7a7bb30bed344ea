/* A cache's packed rows. A page is coded once and never changes; it only loses rows. */
#ifndef KVS_PACK_H
#define KVS_PACK_H

#include "base/settings.h"
#include "cache/item.h"
#include "kvskim_pack.h"
#include "pack/codec.h"

/* What context shifts have done to some keys since they were coded. */
typedef struct kvs_frame {
    int32_t shift; /* in positions */
    float gain;    /* of the rotated channels */
} kvs_frame;

static inline bool kvs_same_frame(kvs_frame a, kvs_frame b) {
    return a.shift == b.shift && a.gain == b.gain;
}
static const kvs_frame kvs_unshifted = {0, 1};

typedef struct kvs_packed_page {
    uint64_t held;       /* the rows that a token has; 0 if the page is free */
    int32_t first_token; /* row i is this token + i, or if it is negative they may lie anywhere */
    kvs_frame frame;
    bool intact; /* it has lost no row, so its mean value is that of the held ones */
} kvs_packed_page;

/* Where a token's rows are. From KVS_FIRST_HOME on, it counts the rows of the pages. */
typedef uint32_t kvs_home;
enum {
    KVS_EXACT = 0,
    KVS_COPIED = 1,    /* exact for now, but they may have been packed before */
    KVS_UNCODABLE = 2, /* exact for good */
    KVS_FIRST_HOME = KVS_PAGE
};

static inline int kvs_page_of_home(kvs_home home) { return (int)(home / KVS_PAGE) - 1; }
static inline kvs_home kvs_home_at(int page, int row) { return (page + 1U) * KVS_PAGE + row; }

/* Pages lie in segments, which are mappings that never move. In a segment each head has a stretch
 * for its entries' fronts, which follow one another in the order of their pages, and one for their
 * values. Only what is written takes memory. */
enum { KVS_SEGMENT_PAGES = 256 };

typedef struct kvs_entry_place {
    uint32_t front_at; /* in its head's stretch */
    kvs_form form;
} kvs_entry_place;

typedef struct kvs_packed {
    struct kvs_pack *pack;
    kvs_view rows; /* its heads, widths and types; no heads before the first rows */
    kvs_codec codec;
    size_t front_stretch, head_bytes; /* in a segment */
    kvs_home *homes;                  /* [tokens] */
    kvs_packed_page *pages;           /* [page_room]; the next two are of its allocation */
    kvs_entry_place *places;          /* [page_room][heads] */
    uint8_t **segments;
    int tokens, page_room, segment_count;
    int page_count; /* up to the last that is held */
    int pages_held, tokens_held;
    int provisional_pages;
    int lowest_free; /* where the search for a free page starts */
    size_t entry_bytes;
    kvs_rotation rotation;        /* of its shifts */
    struct kvs_frame_note *notes; /* with that: see kvs_note_frame */
    float *squares;               /* in a store, [heads][key width] of its latest queries */
    bool has_squares;
} kvs_packed;

struct kvs_pack {
    kvs_settings settings;
    kvs_allocator allocator;
    int layer_count;
    kvs_packed layers[];
};

static inline kvs_home kvs_home_of(const kvs_packed *layer, int token) {
    return token < layer->tokens ? layer->homes[token] : KVS_EXACT;
}

static inline kvs_entry_place *kvs_place_in(const kvs_packed *layer, size_t page, int head) {
    return &layer->places[page * layer->rows.heads + head];
}

static inline kvs_entry kvs_entry_of(const kvs_packed *layer, size_t page, int head) {
    const kvs_entry_place *place = kvs_place_in(layer, page, head);
    uint8_t *fronts = layer->segments[page / KVS_SEGMENT_PAGES] + head * layer->head_bytes;
    return (kvs_entry){&layer->codec.shapes[place->form.key_bits], fronts + place->front_at,
                       fronts + layer->front_stretch +
                           page % KVS_SEGMENT_PAGES * kvs_value_bytes(&layer->codec)};
}

/* ---- pack.c ---- */

kvs_status kvs_pack_open(kvs_context *context, const kvs_settings *settings, int layers,
                         kvs_pack **pack);
size_t kvs_packed_bytes(const kvs_packed *layer);

/* Refuses rows that cannot be packed, or that differ from the layer's. */
kvs_status kvs_packed_check(kvs_context *context, const kvs_packed *layer, const kvs_view *rows);
kvs_status kvs_packed_reserve_tokens(kvs_context *context, kvs_packed *layer, int tokens);
/* Makes sure of that many free pages, for rows like these. */
kvs_status kvs_packed_reserve_pages(kvs_context *context, kvs_packed *layer, const kvs_view *rows,
                                    int pages);
/* Takes a reserved page for entries of these forms[heads], and returns its number. The caller
 * writes the entries and its tokens' homes. */
int kvs_packed_add_page(kvs_packed *layer, kvs_packed_page page, const kvs_form *forms);
/* Whether any of its entries is. */
bool kvs_page_is_provisional(const kvs_packed *layer, int page);
/* Scratch for a pass over some pages. It lasts until the context's next call on a pack. */
typedef struct kvs_page_scratch {
    int32_t *numbers;
    uint64_t *rows;
    int count;
} kvs_page_scratch;

kvs_status kvs_take_page_scratch(kvs_context *context, kvs_page_scratch *pages);
/* Gives these tokens another home, which is not in a page. There is room for it. */
void kvs_packed_move(kvs_packed *layer, int first, int count, kvs_home home);

/* ---- fill.c ---- */

/* A sequence's rows, by their number in it. */
typedef struct kvs_source {
    const kvs_view *view;
    const int64_t *slots; /* NULL is 0, 1, 2 and so on */
    /* Or else, in a store: numbers are tokens, and the last of `tokens` is at lengths[head] - 1. */
    const int32_t *lengths;
    int tokens;
    const kvs_batch *batch; /* its latest queries. NULL takes the layer's squares, if it has any */
    bool waits;             /* as in kvs_page_rows */
    bool mixed;             /* as in kvs_pack_restored */
} kvs_source;

/* For a store, which packs rows after their batch has gone. Room comes first. */
kvs_status kvs_packed_reserve_squares(kvs_context *context, kvs_packed *layer,
                                      const kvs_view *rows);
void kvs_packed_note_queries(kvs_packed *layer, const kvs_view *rows, const kvs_batch *batch);

int kvs_source_token(const kvs_source *source, int number);
/* Those of KVS_PAGE rows from `first`, and before `end`, that may yet be packed. */
uint64_t kvs_packable(const kvs_packed *layer, const kvs_source *source, int first, int end);
/* The packed ones among them whose pages hold no others, as after a rollback. */
uint64_t kvs_leftovers(const kvs_packed *layer, const kvs_source *source, int first, int end);
/* For a store that has offered the tokens before `end`: where its next page starts. */
int kvs_next_page_start(const kvs_packed *layer, int end);
/* Packs them, a page for each KVS_PAGE from `first`. The first page takes in its leftovers. */
kvs_status kvs_packed_fill(kvs_context *context, kvs_packed *layer, const kvs_source *source,
                           int first, int end);

/* ---- items.c: work lists, whose slots are numbers of pages ---- */

typedef struct kvs_packed_items {
    kvs_item *items;
    int room, count; /* the count goes on past the room */
    int rows;
    kvs_item last;
    bool positioned; /* even plain rows need their positions */
} kvs_packed_items;

/* Adds the packed rows of an item of the view, unless `to` is NULL, and returns them. */
uint64_t kvs_list_packed(const kvs_packed *layer, const kvs_view *view, kvs_item item,
                         kvs_packed_items *to);
/* Adds a store's packed tokens from `first` up to `end`. They are plain from `plain` on. */
void kvs_list_packed_tokens(const kvs_packed *layer, int first, int plain, int end,
                            kvs_packed_items *to);

/* ---- rotation.c ---- */

/* Checks it against the view's rows. A layer keeps its first rotation, and refuses any other. */
kvs_status kvs_packed_take_rotation(kvs_context *context, kvs_packed *layer, const kvs_view *view,
                                    const kvs_rotation *given);

/* Takes a coded key to where it is now. A query meets it once it is rotated the other way.
 * The rotor starts with a shift of 0, and saves finding the same angles again. */
void kvs_rotate(const kvs_packed *layer, kvs_rotor *rotor, int64_t shift, float gain,
                float *vector);

/* A shifted key that is read back lies on no grid, so each coding would add an error. The layer
 * therefore notes the frames of some such keys, by a hash of head 0's row, and codes them in those
 * again. Notes may be lost or false: any frame serves. NULL is for a row that a shift has parted
 * from its page, and that would be coded in its neighbours' frame after each later one. */
void kvs_note_frame(const kvs_packed *layer, const uint8_t *key, const kvs_frame *frame);
/* Leaves *frame alone if there is no note. Returns false for a parted row, which stays exact. */
bool kvs_find_frame(const kvs_packed *layer, const uint8_t *key, kvs_frame *frame);

/* ---- read.c ---- */

/* Writes one side of the packed ones among some tokens, the first at `to`, in the rows' own type.
 */
void kvs_packed_read(const kvs_context *context, const kvs_packed *layer, kvs_side side, int first,
                     int count, uint8_t *to, size_t token_stride, size_t head_stride);

/* The same for one row. */
void kvs_packed_read_row(const kvs_kernels *kernels, const kvs_packed *layer, kvs_side side,
                         int token, int head, kvs_rotor *rotor, uint8_t *to);

/* ---- export.c: the public calls of these names, on checked tokens ---- */

kvs_status kvs_packed_export(kvs_context *context, const kvs_packed *layer, const int32_t *tokens,
                             int count, uint8_t *bytes, size_t *size);
kvs_status kvs_packed_import(kvs_context *context, kvs_packed *layer, const int32_t *tokens,
                             int count, const uint8_t *bytes, size_t size);

#endif
