#include "sequences.h"

#include <string.h>

#include "ggml/host.h"
#include "util/util.h"

/* A sequence that has stood still this long has ended, or will next get a prompt. Only a sliding
 * window's is needed then, to know where its pages begin. */
enum { IDLE_GRAPHS = 64, IDLE_WINDOW_GRAPHS = 1 << 16 };

void sequence_drop_store(sequence *self) {
    kvs_store_free(self->store);
    self->store = NULL;
}

/* Its tokens are no longer a prefix of what they were. */
static void reset_scores(sequence *self, int tokens) {
    sequence_drop_store(self);
    for (int i = 0; i < KVS_MAX_LAYERS; i++) {
        if (self->observed[i]) free(self->observed[i]);
        self->observed[i] = NULL;
    }
    self->settled_at = tokens + SETTLING_TOKENS;
}

static void unlink_sequence(sequence **link) {
    sequence *gone = *link;
    *link = gone->next;
    reset_scores(gone, 0);
    free(gone->slots);
    free(gone);
}

void tracker_forget(tracker *self) {
    while (self->sequences) unlink_sequence(&self->sequences);
}

void tracker_free(tracker *self) {
    tracker_forget(self);
    cells_free(&self->table);
    free(self->expected);
}

void tracker_begin_graph(tracker *self, const int64_t *slots, size_t count) {
    const cell *cells = self->table.cells;
    cells_begin_graph(&self->table, slots, count);
    for (sequence **link = &self->sequences; *link;) {
        const sequence *old = *link;
        const bool overwritten = cells[old->slots[old->hidden]].stamp > old->stamp &&
                                 cells[old->slots[old->tokens - 1]].stamp > old->stamp;
        if (overwritten ||
            self->table.graph - old->graph > (old->hidden ? IDLE_WINDOW_GRAPHS : IDLE_GRAPHS)) {
            unlink_sequence(link);
        } else {
            link = &(*link)->next;
        }
    }
}

/* ---- The first query ---- */

/* How many cells it sees besides its own. -1 if any is newer or carries a bias. */
static int count_older(const tracker *self, const run *next) {
    const cell *cells = self->table.cells + next->first_slot;
    const int64_t own = next->slots[0] - next->first_slot;
    if (own < 0 || own >= next->cells || next->mask[own]) return -1;
    int seen = 0;
    for (int i = 0; i < next->cells; i++) {
        if (next->mask[i] == MASK_HIDDEN) continue;
        if (next->mask[i] || cells[i].stamp > cells[own].stamp) return -1;
        seen++;
    }
    return seen - 1;
}

static bool is_seen(const tracker *self, const run *next, const sequence *known, int token) {
    const int slot = known->slots[token], at = slot - next->first_slot;
    return token >= known->lost && at >= 0 && at < next->cells && next->mask[at] != MASK_HIDDEN &&
           self->table.cells[slot].stamp <= known->stamp;
}

/* A sequence that has all the older cells: one that the query continues, or else one to shorten. */
static sequence *find(const tracker *self, const run *next, int older, bool continues) {
    for (sequence *known = self->sequences; known && older; known = known->next) {
        if (known->tokens < older) continue;
        if (continues ? !is_seen(self, next, known, known->tokens - 1)
                      : known->graph == self->table.graph)
            continue;
        int seen = 0;
        for (int token = 0; token < known->tokens; token++)
            seen += is_seen(self, next, known, token);
        if (seen == older && (known->graph != self->table.graph || seen == known->tokens))
            return known;
    }
    return NULL;
}

static void reserve(sequence *self, int tokens) {
    if (tokens <= self->capacity) return;
    self->capacity = tokens + tokens / 2;
    self->slots = reallocate(self->slots, self->capacity, sizeof *self->slots);
}

static void number_cells(tracker *self, const sequence *own, int first) {
    for (int token = first; token < own->tokens; token++)
        self->table.cells[own->slots[token]].position = (own->forgotten + token) % KVS_MAX_LENGTH;
}

/* Goes on from the first cell's position, which saved state may have been marked with. */
static void renumber(tracker *self, sequence *own) {
    const int32_t first = self->table.cells[own->slots[0]].position;
    own->forgotten = first < 0 ? 0 : first;
    number_cells(self, own, 0);
}

static sequence *start(tracker *self, const run *next, int older) {
    sequence *made = allocate_zeros(1, sizeof *made);
    made->next = self->sequences;
    self->sequences = made;
    reserve(made, older + 1);
    for (int i = 0; i < next->cells; i++) {
        if (next->mask[i] != MASK_HIDDEN) made->slots[made->tokens++] = next->first_slot + i;
    }
    cells_sort(&self->table, made->slots, made->tokens);
    made->tokens--; /* the query's own cell */
    renumber(self, made);
    return made;
}

/* Moves a sliding window's start to this token. A few pages before it are kept, so that the pages
 * stay as they are, through a rollback too. */
static void slide_window(const tracker *self, sequence *known, int first) {
    const int gone = first >= 3 * PAGE_CELLS ? (first / PAGE_CELLS - 2) * PAGE_CELLS : 0;
    for (int token = known->lost; token < first; token++) {
        if (self->table.cells[known->slots[token]].stamp > known->stamp) known->lost = token + 1;
    }
    known->lost = known->lost > gone ? known->lost - gone : 0;
    known->forgotten = (known->forgotten + gone) % KVS_MAX_LENGTH;
    known->hidden = first - gone;
    known->tokens -= gone;
    if (gone) memmove(known->slots, known->slots + gone, known->tokens * sizeof *known->slots);
}

static void roll_back(sequence *known, int tokens) {
    known->tokens = tokens;
    if (known->settled_at > tokens + SETTLING_TOKENS) known->settled_at = 0;
    if (tokens < known->least_tokens) sequence_drop_store(known);
    for (int i = 0; i < KVS_MAX_LAYERS; i++) observation_truncate(known->observed[i], tokens);
}

/* After tokens were removed from its start or its middle, as in a context shift. */
static void compact(tracker *self, const run *next, sequence *known) {
    int kept = 0;
    for (int token = 0; token < known->tokens; token++) {
        if (is_seen(self, next, known, token)) known->slots[kept++] = known->slots[token];
    }
    known->tokens = kept;
    known->hidden = known->lost = 0;
    renumber(self, known);
    reset_scores(known, kept);
}

/* Keeps the `older` tokens that the query sees. */
static void keep_visible(tracker *self, const run *next, sequence *known, int older, int window) {
    int first = 0, end = known->tokens;
    while (!is_seen(self, next, known, first)) first++;
    while (!is_seen(self, next, known, end - 1)) end--;
    const bool slides = window == older + 1 && (first == known->hidden + 1 ||
                                                (end < known->tokens && first <= known->hidden));
    if (end - first == older && (!first || slides)) {
        roll_back(known, end);
        slide_window(self, known, first);
    } else {
        compact(self, next, known);
    }
}

/* ---- The others ---- */

static const uint16_t *mask_of(const run *next, int query) {
    return (const uint16_t *)((const uint8_t *)next->mask + query * next->mask_stride);
}

int count_visible(const uint16_t *mask, int cells) {
    int count = 0;
#pragma omp simd reduction(+ : count)
    for (int i = 0; i < cells; i++) count += mask[i] != MASK_HIDDEN;
    return count;
}

/* Whether each later query sees one token more, and once it sees `window`, an old one less. Moves
 * the sequence's window along. */
static bool is_causal(tracker *self, const run *next, sequence *own, int window) {
    if (next->queries == 1) return true;
    const size_t bytes = next->cells * sizeof *next->mask;
    uint16_t *expected = self->expected =
        memcpy(reallocate(self->expected, bytes, 1), next->mask, bytes);
    for (int query = 1; query < next->queries; query++) {
        const int64_t added = next->slots[query] - next->first_slot;
        if (added < 0 || added >= next->cells || expected[added] != MASK_HIDDEN) return false;
        expected[added] = 0;
        if (next->first_token + query - own->hidden == window)
            expected[own->slots[own->hidden++] - next->first_slot] = MASK_HIDDEN;
        if (memcmp(expected, mask_of(next, query), bytes) != 0) return false;
    }
    return true;
}

void tracker_follow(tracker *self, run *next) {
    const int older = count_older(self, next);
    if (older < 0) return;
    const int window = count_visible(mask_of(next, next->queries - 1), next->cells);
    sequence *own = find(self, next, older, true);
    if (!own) own = find(self, next, older, false);
    next->went_back = !own || own->tokens != older;
    if (!own) own = start(self, next, older);
    if (own->tokens != older || own->hidden) keep_visible(self, next, own, older, window);

    next->first_token = own->tokens;
    reserve(own, own->tokens + next->queries);
    for (int i = 0; i < next->queries; i++) own->slots[own->tokens++] = (int32_t)next->slots[i];
    number_cells(self, own, next->first_token);
    const bool causal = window > 0 && is_causal(self, next, own, window);
    /* A second run in one graph has rows that later layers have yet to write. */
    if (!causal || own->hidden || own->graph == self->table.graph) reset_scores(own, own->tokens);
    own->stamp = self->table.cells[next->slots[next->queries - 1]].stamp;
    own->graph = self->table.graph;
    next->sequence = causal ? own : NULL;
    next->window = own->hidden ? window : 0;
}
