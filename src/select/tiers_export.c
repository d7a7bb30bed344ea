/* Lays a layer's tiers out for a GPU. */
#include <string.h>

#include "select/tiers_layout.h"
#include "select/vestige.h"

static void write_entry(const kvs_vestige *state, int page, kvs_tiers_layout layout, uint8_t *to) {
    const kvs_sketch *sketch = &state->sketch;
    const size_t first = (size_t)page * KVS_PAGE, dim = kvs_code_dim(sketch);
    memcpy(to, &state->kept[page], sizeof *state->kept);
    if (!sketch->rank) return;
    memcpy(to + offsetof(kvs_tiers_entry, residuals), sketch->residuals + first,
           KVS_PAGE * sizeof *sketch->residuals);
    for (size_t row = 0; row < KVS_PAGE; row++)
        memcpy(to + sizeof(kvs_tiers_entry) + row * layout.code_stride * sizeof *sketch->codes,
               sketch->codes + (first + row) * dim, dim * sizeof *sketch->codes);
}

size_t kvs_tiers_export(const kvs_vestige *state, uint8_t *bytes) {
    static const kvs_vestige none;
    if (!state) state = &none;
    const kvs_sketch *sketch = &state->sketch;
    const kvs_tiers_layout layout =
        kvs_lay_out_tiers(sketch->content, sketch->branch, sketch->rank);
    const int pages = state->closed / KVS_PAGE;
    const size_t size = layout.header_bytes + (size_t)pages * layout.entry_bytes;
    if (!bytes) return size;
    /* On a GPU the projected query is f16 too. */
    const kvs_tiers_header header = {state->closed, sketch->trust, kvs_sketch_rounding(sketch),
                                     kvs_trigger_slack(sketch, 2)};
    memset(bytes, 0, size);
    memcpy(bytes, &header, sizeof header);
    if (sketch->rank)
        memcpy(bytes + sizeof header, sketch->basis, layout.header_bytes - sizeof header);
    for (int page = 0; page < pages; page++)
        write_entry(state, page, layout,
                    bytes + layout.header_bytes + (size_t)page * layout.entry_bytes);
    return size;
}
