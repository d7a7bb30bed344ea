#include "sequences.h"

#include <stdlib.h>
#include <string.h>

#include "notes.h"
#include "plugin.h"

enum { HIDDEN = 0xFC00, MAGNITUDE = 0x7FFF }; /* f16's -infinity, and all but its sign */
/* A sequence that has stood still this long has ended, or will next get a prompt. */
enum { IDLE_GRAPHS = 64 };

void sequence_drop_store(sequence *self) {
    kvs_store_free(self->store);
    self->store = NULL;
}

static void drop_notes(sequence *self) {
    for (int i = 0; i < self->layers; i++) {
        free(self->notes[i]);
        self->notes[i] = NULL;
    }
}

static void unlink_sequence(sequence **link) {
    sequence *gone = *link;
    *link = gone->next;
    sequence_drop_store(gone);
    drop_notes(gone);
    free(gone->slots);
    free(gone);
}

void tracker_cover(tracker *self, size_t slots) {
    if (slots <= self->slots) return;
    self->stamps = reallocate(self->stamps, slots, sizeof *self->stamps);
    memset(self->stamps, 0, slots * sizeof *self->stamps);
    self->slots = slots;
}

void tracker_forget(tracker *self) {
    while (self->sequences) unlink_sequence(&self->sequences);
    for (size_t i = 0; i < self->run_capacity; i++) self->runs[i].sequence = NULL;
}

void tracker_free(tracker *self) {
    tracker_forget(self);
    free(self->runs);
    free(self->stamps);
}

void tracker_note_written(tracker *self, int64_t slot) { self->stamps[slot] = ++self->clock; }

void tracker_begin_graph(tracker *self, const int64_t *slots, size_t count) {
    self->graph++;
    for (size_t i = 0; i < count; i++) tracker_note_written(self, slots[i]);
    if (count > self->run_capacity) {
        self->runs = reallocate(self->runs, count, sizeof *self->runs);
        memset(self->runs, 0, count * sizeof *self->runs);
        self->run_capacity = count;
    }
    for (sequence **link = &self->sequences; *link;) {
        const sequence *old = *link;
        const bool overwritten = self->stamps[old->slots[0]] > old->stamp &&
                                 self->stamps[old->slots[old->tokens - 1]] > old->stamp;
        if (overwritten || self->graph - old->graph > IDLE_GRAPHS) {
            unlink_sequence(link);
        } else {
            link = &(*link)->next;
        }
    }
}

/* How many cells a query sees besides its own. -1 if any is newer or carries a bias. */
static int count_older(const tracker *self, const run_shape *shape, const uint16_t *mask,
                       int64_t own_slot) {
    const uint64_t *stamps = self->stamps + shape->first_slot, own = self->stamps[own_slot];
    const int64_t own_cell = own_slot - shape->first_slot;
    if (own_cell < 0 || own_cell >= shape->cells || mask[own_cell] == HIDDEN) return -1;
    int seen = 0;
    for (int cell = 0; cell < shape->cells; cell++) {
        if (mask[cell] == HIDDEN) continue;
        if (mask[cell] & MAGNITUDE || stamps[cell] > own) return -1;
        seen++;
    }
    return seen - 1;
}

static bool is_seen(const tracker *self, const run_shape *shape, const sequence *known, int token) {
    const int64_t slot = known->slots[token], cell = slot - shape->first_slot;
    return cell >= 0 && cell < shape->cells && shape->first_mask[cell] != HIDDEN &&
           self->stamps[slot] <= known->stamp && slot != shape->slots[0];
}

/* A sequence that has all the older cells, and if possible no others. */
static sequence *find(const tracker *self, const run_shape *shape, int older) {
    sequence *found = NULL;
    for (sequence *known = self->sequences; known && older; known = known->next) {
        if (known->tokens < older) continue;
        int seen = 0;
        for (int token = 0; token < known->tokens; token++)
            seen += is_seen(self, shape, known, token);
        if (seen == older && seen == known->tokens) return known;
        if (seen == older && known->graph != self->graph) found = known;
    }
    return found;
}

static void reserve(sequence *self, int tokens) {
    if (tokens <= self->capacity) return;
    self->capacity = tokens + tokens / 2;
    self->slots = reallocate(self->slots, self->capacity, sizeof *self->slots);
}

static int by_stamp(const void *a, const void *b, void *stamps) {
    const uint64_t first = ((const uint64_t *)stamps)[*(const int64_t *)a];
    const uint64_t second = ((const uint64_t *)stamps)[*(const int64_t *)b];
    return (first > second) - (first < second);
}

static sequence *start(tracker *self, const run_shape *shape, int older, int layers) {
    const size_t bytes = sizeof(sequence) + layers * sizeof(layer_notes *);
    sequence *made = memset(reallocate(NULL, bytes, 1), 0, bytes);
    made->layers = layers;
    made->next = self->sequences;
    self->sequences = made;
    reserve(made, older + 1);
    for (int cell = 0; cell < shape->cells; cell++) {
        if (shape->first_mask[cell] != HIDDEN)
            made->slots[made->tokens++] = shape->first_slot + cell;
    }
    qsort_r(made->slots, made->tokens, sizeof *made->slots, by_stamp, self->stamps);
    made->tokens--; /* the query's own cell */
    return made;
}

static void unsettle(sequence *self, int tokens) {
    sequence_drop_store(self);
    self->settled_at = tokens + SETTLING_TOKENS;
}

/* Keeps the tokens that the run sees. */
static void cut_back(const tracker *self, const run_shape *shape, sequence *known) {
    int kept = 0;
    bool gaps = false;
    for (int token = 0; token < known->tokens; token++) {
        if (!is_seen(self, shape, known, token)) continue;
        gaps |= token != kept;
        known->slots[kept++] = known->slots[token];
    }
    known->tokens = kept;
    if (gaps) {
        drop_notes(known);
        unsettle(known, kept);
    } else if (known->settled_at > kept + SETTLING_TOKENS) {
        known->settled_at = 0;
    }
    if (kept < known->least_tokens) sequence_drop_store(known);
    for (int i = 0; i < known->layers; i++) notes_truncate(known->notes[i], kept);
}

sequence *tracker_follow(tracker *self, const run_shape *shape, int layers, bool *went_back) {
    const int64_t last_slot = shape->slots[shape->queries - 1];
    const int older = count_older(self, shape, shape->first_mask, shape->slots[0]);
    if (older < 0) return NULL;
    sequence *found = find(self, shape, older);
    *went_back = !found || found->tokens != older;
    if (!found) found = start(self, shape, older, layers);
    if (found->tokens != older) cut_back(self, shape, found);

    /* A second run in one graph has rows that later layers have yet to write. */
    const int tokens = older + shape->queries;
    if (found->graph == self->graph ||
        (shape->queries > 1 && count_older(self, shape, shape->last_mask, last_slot) != tokens - 1))
        unsettle(found, tokens);
    reserve(found, tokens);
    memcpy(found->slots + older, shape->slots, shape->queries * sizeof *found->slots);
    found->tokens = tokens;
    found->stamp = self->stamps[last_slot];
    found->graph = self->graph;
    return found;
}
