/* Gives packed rows back to a host. */
#include "base/phases.h"
#include "pack/pack.h"

typedef struct job {
    const kvs_kernels *kernels;
    const kvs_packed *layer;
    kvs_side side;
    int first, count;
    uint8_t *to;
    size_t token_stride, head_stride;
} job;

void kvs_packed_read_row(const kvs_kernels *kernels, const kvs_packed *layer, kvs_side side,
                         int token, int head, kvs_rotor *rotor, uint8_t *to) {
    const kvs_home home = kvs_home_of(layer, token);
    if (home < KVS_FIRST_HOME) return;
    const kvs_view *rows = &layer->rows;
    const bool keys = side == KVS_KEYS, in_key = keys || layer->codec.latent;
    const int page = kvs_page_of_home(home), row = (int)(home % KVS_PAGE);
    float numbers[KVS_MOST_PACKED_WIDTH];
    (in_key ? kvs_decode_key : kvs_decode_value)(&layer->codec, kvs_entry_of(layer, page, head),
                                                 row, numbers);
    const kvs_frame frame = layer->pages[page].frame;
    if (in_key) kvs_rotate(layer, rotor, frame.shift, frame.gain, numbers);
    kvs_store_row(kernels, numbers, keys ? rows->key_type : rows->value_type,
                  keys ? rows->key_width : rows->value_width, to);
    if (keys && !head && layer->notes && row % KVS_RUN == 0) kvs_note_frame(layer, to, &frame);
}

static void read_head(void *argument, int head, int worker) {
    (void)worker;
    const job *all = argument;
    kvs_rotor rotor = {0};
    for (int i = 0; i < all->count; i++)
        kvs_packed_read_row(all->kernels, all->layer, all->side, all->first + i, head, &rotor,
                            all->to + i * all->token_stride + head * all->head_stride);
}

void kvs_packed_read(const kvs_context *context, const kvs_packed *layer, kvs_side side, int first,
                     int count, uint8_t *to, size_t token_stride, size_t head_stride) {
    job all = {context->kernels, layer, side, first, count, NULL, token_stride, head_stride};
    all.to = to;
    if (!layer->pages_held) return;
    if (count >= KVS_PAGE) {
        kvs_run_tasks(context, layer->rows.heads, read_head, &all);
    } else {
        for (int head = 0; head < layer->rows.heads; head++) read_head(&all, head, 0);
    }
}
