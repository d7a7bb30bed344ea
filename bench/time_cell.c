/* Times one layer's attention in one cell of bench_shapes.py, which documents the arguments.
 *
 * usage: time_cell CELL [LIBRARY SETTING PART]...
 *
 * A library is a build of kvskim or of ggml. The runners take turns on the same rows, which are
 * laid out as llama.cpp's are. It prints each one's median seconds, scaled to the whole cell. */
#include <dlfcn.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "kernels/kernels.h"
#include "kvskim_pack.h"
#include "random.h"

enum {
    MOST_RUNNERS = 16,
    MOST_TURNS = 1001,
    MOST_SEQUENCES = 16,
    PERIOD = 1024,       /* tokens, after which the rows repeat */
    CELL_PADDING = 256,  /* llama.cpp attends a multiple of this many cells */
    PROMPT_QUERIES = 32, /* that come before the cell's; a batch this long is a prompt too */
    SINK_KEY = 64,
    FLUSHED_BYTES = 64 << 20,
    ALIGNMENT = 2 << 20
};

// clang-format off
#define FOR_OURS(X)                                                                                \
    X(kvs_context_create) X(kvs_context_error) X(kvs_context_set_threads) X(kvs_context_set_kernels) X(kvs_policy_parse)      \
    X(kvs_policy_describe) X(kvs_index_create) X(kvs_index_invalidate) X(kvs_attend)               \
    X(kvs_pack_suits) X(kvs_pack_create) X(kvs_pack_age_for) X(kvs_pack_forget)                    \
    X(kvs_store_create) X(kvs_store_append) X(kvs_store_attend) X(kvs_store_evict)
/* Forks lay their structs out differently, so only these calls touch them. */
#define FOR_GGML(X)                                                                                \
    X(ggml_init) X(ggml_set_no_alloc) X(ggml_used_mem) X(ggml_new_tensor_1d) X(ggml_view_3d)       \
    X(ggml_nbytes) X(ggml_get_data) X(ggml_flash_attn_ext) X(ggml_flash_attn_ext_add_sinks)        \
    X(ggml_mul_mat) X(ggml_soft_max_ext_inplace) X(ggml_soft_max_add_sinks) X(ggml_transpose)      \
    X(ggml_permute) X(ggml_cont) X(ggml_new_graph) X(ggml_build_forward_expand)                    \
    X(ggml_backend_cpu_init) X(ggml_backend_cpu_set_n_threads) X(ggml_backend_graph_compute)       \
    X(ggml_backend_cpu_buffer_from_ptr) X(ggml_backend_tensor_alloc)
// clang-format on
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name
#define MEMBER(name) __typeof__(name) *name;
#define FIND(name) self->name = dlsym(handle, #name);

/* What a runner attends of the cell: its first heads, and the queries in its middle. */
typedef struct part {
    int heads, group, queries;
} part;

static struct {
    part whole;
    int key_width, value_width; /* if they differ, the rows are MLA's */
    int window, has_sinks, sequences, depth, quantised, cores;
    float spread, sink; /* the logits' standard deviation, and the first token's logit */
    double seconds;     /* that each runner gets */

    int cells; /* of a sequence */
    kvs_view view;
    uint16_t *transposed, *mask;
    float *queries, *sinks;
} cell;

typedef struct runner {
    FOR_OURS(MEMBER)
    FOR_GGML(MEMBER)
    part part;
    const float *checked; /* the output of the first head of the middle query */
    double seconds[MOST_TURNS], spent, overlapped;
    int turns;

    kvs_context *context;
    kvs_policy *policy;
    kvs_index *index;
    kvs_store *store;
    kvs_view view;
    float *out;

    struct ggml_context *tensors;
    struct ggml_cgraph *graph;
    ggml_backend_t backend;
} runner;

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "time_cell: %s\n", message);
    exit(EXIT_FAILURE);
}

/* In huge pages, as the plug-in's cache is. */
static void *allocate(size_t bytes) {
    void *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
    require(memory, "out of memory");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

/* ---- The cell ---- */

static size_t query_floats(void) {
    return (size_t)cell.whole.heads * cell.whole.group * cell.key_width;
}

/* Numbers from -1 to 1, for every sequence's cells. */
static uint8_t *make_rows(size_t token_bytes, uint64_t seed) {
    const size_t bytes = token_bytes * cell.cells * cell.sequences, period = token_bytes * PERIOD;
    uint8_t *rows = allocate(bytes + period);
    for (size_t at = 0; at < period; at += sizeof(uint16_t)) {
        uint16_t two = kvs_to_half(random_signed(&seed));
        if (cell.quantised)
            two = at % kvs_chunk_bytes(KVS_Q8_0) ? (uint16_t)random_next(&seed) | 0x0101
                                                 : kvs_to_half(1.0F / INT8_MAX);
        memcpy(rows + at, &two, sizeof two);
    }
    for (size_t at = period; at < bytes; at += period) memcpy(rows + at, rows, period);
    return rows;
}

static void make_sink_key(uint8_t *row) {
    const uint16_t half = kvs_to_half(cell.quantised ? (float)SINK_KEY / INT8_MAX : SINK_KEY);
    memset(row, 0, kvs_chunk_bytes(cell.view.key_type));
    memcpy(row, &half, sizeof half);
    if (cell.quantised) row[sizeof half] = INT8_MAX;
}

static void make_cache(void) {
    const kvs_type type = cell.quantised ? KVS_Q8_0 : KVS_F16;
    const size_t row = kvs_row_bytes(type, cell.key_width), token = row * cell.whole.heads;
    const int slots = cell.cells * cell.sequences;
    uint8_t *keys = make_rows(token, 1);
    int32_t *slot_map = allocate(slots * sizeof *slot_map);
    for (int i = 0; i < slots; i++) slot_map[i] = i;
    cell.view =
        (kvs_view){.size = sizeof(kvs_view),
                   .keys = keys,
                   .values = cell.key_width == cell.value_width ? make_rows(token, 2) : keys,
                   .key_token_stride = token,
                   .key_head_stride = row,
                   .value_token_stride = token,
                   .value_head_stride = row,
                   .key_type = type,
                   .value_type = type,
                   .key_width = cell.key_width,
                   .value_width = cell.value_width,
                   .blocks = slots / KVS_PAGE,
                   .block_tokens = KVS_PAGE,
                   .slot_map = slot_map};
    for (int i = 0; cell.sink && i < cell.sequences * cell.whole.heads; i++)
        make_sink_key(keys + i / cell.whole.heads * token * cell.cells +
                      i % cell.whole.heads * row);
}

/* The cell's queries come after the prompt's, and each sequence's after the one before. */
static void make_queries(void) {
    const size_t floats = (PROMPT_QUERIES + cell.whole.queries * cell.sequences) * query_floats();
    const int mask_rows = kvs_round_up(cell.whole.queries, KVS_PAGE);
    uint64_t seed = 3;
    cell.queries = allocate(floats * sizeof(float));
    for (size_t i = 0; i < floats; i++)
        cell.queries[i] = i % cell.key_width ? 3 * cell.spread * random_signed(&seed)
                                             : cell.sink * sqrtf((float)cell.key_width) / SINK_KEY;
    cell.queries += PROMPT_QUERIES * query_floats();
    if (cell.has_sinks)
        cell.sinks = memset(allocate(query_floats() * sizeof(float)), 0, query_floats());
    uint16_t *entry = cell.mask = allocate(sizeof *entry * mask_rows * cell.cells);
    const uint16_t hidden = kvs_to_half(-INFINITY);
    for (int own = cell.depth; own < cell.depth + mask_rows; own++) {
        for (int i = 0; i < cell.cells; i++)
            *entry++ = i > own || (cell.window && i <= own - cell.window) ? hidden : 0;
    }
}

/* [sequences][heads][value_width][cells], as llama.cpp keeps values without flash attention. */
static void transpose_values(int heads) {
    const size_t channels = (size_t)heads * cell.value_width, cells = cell.cells;
    const uint16_t *values = cell.view.values;
    uint16_t *to = cell.transposed = allocate(sizeof *to * cell.sequences * channels * cells);
    for (size_t line = 0; line < cell.sequences * channels; line++, to += cells) {
        for (size_t i = 0; i < cells && i < PERIOD; i++)
            to[i] = values[(line / channels * cells + i) % PERIOD * cell.view.value_token_stride /
                               sizeof *to +
                           line % channels];
        for (size_t i = PERIOD; i < cells; i += CELL_PADDING)
            memcpy(to + i, to + i - PERIOD, CELL_PADDING * sizeof *to);
    }
}

static int first_query(part own) { return cell.whole.queries / 2 - own.queries / 2; }

/* ---- kvskim ---- */

static void check(const runner *self, kvs_status status) {
    if (status) require(false, self->kvs_context_error(self->context));
}

/* Attends and then packs, as the plug-in does, the `count` queries from `first`. */
static void attend(const runner *self, int first, int32_t count) {
    int32_t lengths[MOST_SEQUENCES], counts[MOST_SEQUENCES];
    uint8_t prefill[MOST_SEQUENCES];
    for (int i = 0; i < cell.sequences; i++) {
        lengths[i] = cell.depth + first + count;
        counts[i] = count;
        prefill[i] = count >= PROMPT_QUERIES;
    }
    /* The slot map counts from 0, as a table of each sequence's blocks does. */
    kvs_batch batch = {.size = sizeof batch,
                       .queries = cell.queries + first * (ptrdiff_t)query_floats(),
                       .query_stride = first < 0 ? 0 : sizeof(float) * query_floats(),
                       .query_head_stride = sizeof(float) * cell.key_width,
                       .block_table = self->store ? NULL : cell.view.slot_map,
                       .table_width = cell.cells / KVS_PAGE,
                       .lengths = lengths,
                       .query_counts = counts,
                       .prefill = prefill,
                       .sinks = cell.sinks,
                       .sliding_window = cell.window,
                       .sequences = cell.sequences,
                       .query_heads = self->part.heads * self->part.group,
                       .scale = 1 / sqrtf((float)cell.key_width)};
    if (self->store) {
        check(self, self->kvs_store_attend(self->context, self->store, 0, &batch, self->out, NULL));
        return;
    }
    check(self, self->kvs_attend(self->context, self->policy, self->index, &self->view, &batch,
                                 self->out, NULL));
    kvs_view own = self->view;
    own.blocks = batch.sequences = 1;
    own.block_tokens = *lengths;
    for (int i = 0; own.pack && i < cell.sequences; i++, own.slot_map += cell.cells)
        check(self, self->kvs_pack_age_for(self->context, &own, &batch, NULL, *lengths, NULL));
}

/* Under `cores`, a phase's tasks run in turn, and only the slowest counts. */
static void run_in_turn(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job) {
    double slowest = 0, times[2] = {omp_get_wtime()};
    const double start = *times;
    for (int i = 0; i < count; i++, times[0] = times[1]) {
        work(job, i);
        times[1] = omp_get_wtime();
        slowest = fmax(slowest, times[1] - times[0]);
    }
    ((runner *)user)->overlapped += *times - start - slowest;
}

/* Reads the last queries of a prompt, and so evicts, packs or summarises the rows before them. */
static void open_ours(runner *self, const char *policy) {
    const kvs_context_options options = {sizeof options, self,
                                         .parallel_for = cell.cores ? run_in_turn : NULL};
    kvs_policy_info info = {.size = sizeof info};
    kvs_view *view = &self->view;
    *view = cell.view;
    view->heads = self->part.heads;
    require(!self->kvs_context_create(&options, &self->context), "out of memory");
    if (cell.cores) check(self, self->kvs_context_set_threads(self->context, cell.cores));
    const char *kernels = getenv("KVSKIM_KERNELS");
    if (kernels) check(self, self->kvs_context_set_kernels(self->context, kernels));
    check(self, self->kvs_policy_parse(self->context, policy, &self->policy));
    check(self, self->kvs_policy_describe(self->context, self->policy, &info));
    check(self, self->kvs_index_create(self->context, view->blocks, KVS_PAGE, &self->index));
    if (info.evicts) {
        check(self, self->kvs_store_create(self->context, self->policy, 1, &self->store));
        view->blocks = 1;
        view->block_tokens = cell.depth;
        check(self, self->kvs_store_append(self->context, self->store, 0, view, NULL, cell.depth));
    } else if (self->kvs_pack_suits(self->policy, view) &&
               (!cell.window || cell.depth <= cell.window || info.packs)) {
        check(self, self->kvs_pack_create(self->context, self->policy, 1, &view->pack));
    }
    const size_t floats = (size_t)self->part.heads * self->part.group * cell.value_width;
    self->out = allocate(sizeof(float) * floats * cell.sequences *
                         kvs_max(self->part.queries, PROMPT_QUERIES));
    if (!info.lossy) self->checked = self->out + self->part.queries / 2 * floats;
    const int count = self->store ? PROMPT_QUERIES : 1;
    attend(self, -count, count);
    if (self->store) check(self, self->kvs_store_evict(self->context, self->store, 0, NULL));
}

/* Leaves the next turn the packing and the summaries that this one had to do. */
static void take_back(const runner *self) {
    enum { EXACT_TOKENS = 2 * KVS_PAGE };
    const int first = cell.depth + first_query(self->part), aged = first - EXACT_TOKENS;
    if (self->part.queries < KVS_PAGE) return;
    check(self, self->kvs_index_invalidate(self->context, self->index, first, cell.cells - first));
    if (self->view.pack)
        check(self, self->kvs_pack_forget(self->context, self->view.pack, 0, aged,
                                          cell.cells - aged, false));
}

/* ---- ggml ---- */

typedef struct ggml_tensor tensor;

/* [heads][rows][width], over our memory. */
static tensor *wrap(const runner *self, enum ggml_type type, const void *data, int width, int rows,
                    int heads, size_t row_stride, size_t head_stride) {
    const size_t before = (uintptr_t)data % ALIGNMENT;
    uint8_t *base = (uint8_t *)data - before;
    self->ggml_set_no_alloc(self->tensors, true);
    tensor *all = self->ggml_new_tensor_1d(self->tensors, type, INT64_C(1) << 40);
    self->ggml_backend_tensor_alloc(
        self->ggml_backend_cpu_buffer_from_ptr(base, self->ggml_nbytes(all)), all, base);
    self->ggml_set_no_alloc(self->tensors, false);
    return self->ggml_view_3d(self->tensors, all, width, rows, heads, row_stride, head_stride,
                              before);
}

/* The nodes of llama.cpp's attention, for one sequence. */
static tensor *build_attention(const runner *self, bool flash, size_t sequence) {
    struct ggml_context *tensors = self->tensors;
    const part own = self->part;
    const kvs_view *view = &cell.view;
    const enum ggml_type type = cell.quantised ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
    const size_t token = view->key_token_stride, line = cell.cells * sizeof(uint16_t);
    const size_t at = sequence * cell.cells * token, plane = cell.value_width * line;
    const int heads = own.heads * own.group;
    const int mask_rows = flash ? kvs_round_up(own.queries, KVS_PAGE) : own.queries;
    const float scale = 1 / sqrtf((float)cell.key_width);
    tensor *q = wrap(self, GGML_TYPE_F32, cell.queries + sequence * own.queries * query_floats(),
                     cell.key_width, own.queries, heads, sizeof(float) * query_floats(),
                     sizeof(float) * cell.key_width);
    tensor *k = wrap(self, type, (const uint8_t *)view->keys + at, cell.key_width, cell.cells,
                     own.heads, token, view->key_head_stride);
    tensor *v = wrap(self, type, (const uint8_t *)view->values + at, cell.value_width, cell.cells,
                     own.heads, token, view->key_head_stride);
    tensor *mask =
        wrap(self, GGML_TYPE_F16, cell.mask, cell.cells, mask_rows, 1, line, line * mask_rows);
    const size_t sink_bytes = heads * sizeof(float);
    tensor *sinks = cell.sinks
                        ? wrap(self, GGML_TYPE_F32, cell.sinks, heads, 1, 1, sink_bytes, sink_bytes)
                        : NULL;
    if (flash) {
        tensor *out = self->ggml_flash_attn_ext(tensors, q, k, v, mask, scale, 0, 0);
        self->ggml_flash_attn_ext_add_sinks(out, sinks);
        return out;
    }
    tensor *weights =
        self->ggml_soft_max_ext_inplace(tensors, self->ggml_mul_mat(tensors, k, q), mask, scale, 0);
    self->ggml_soft_max_add_sinks(weights, sinks);
    if (view->values == view->keys) {
        v = self->ggml_cont(tensors, self->ggml_transpose(tensors, v));
    } else {
        if (!sequence) transpose_values(own.heads);
        v = wrap(self, type, (uint8_t *)cell.transposed + sequence * own.heads * plane, cell.cells,
                 cell.value_width, own.heads, line, plane);
    }
    tensor *out = self->ggml_mul_mat(tensors, v, weights);
    return self->ggml_cont(tensors, self->ggml_permute(tensors, out, 0, 2, 1, 3));
}

/* Each sequence gets nodes of its own, so that none pays for another's cells. */
static void open_ggml(runner *self, bool flash) {
    const size_t bytes = (size_t)4 << 30;
    uint8_t *memory = allocate(bytes);
    self->tensors = self->ggml_init((struct ggml_init_params){bytes, memory, false});
    self->graph = self->ggml_new_graph(self->tensors);
    for (int i = 0; i < cell.sequences; i++) {
        tensor *out = build_attention(self, flash, i);
        self->ggml_build_forward_expand(self->graph, out);
        if (!i) self->checked = self->ggml_get_data(out);
    }
    self->checked +=
        (size_t)self->part.queries / 2 * self->part.heads * self->part.group * cell.value_width;
    madvise(memory, self->ggml_used_mem(self->tensors), MADV_POPULATE_WRITE);
    self->backend = self->ggml_backend_cpu_init();
    self->ggml_backend_cpu_set_n_threads(self->backend, omp_get_max_threads());
}

/* ---- Turns ---- */

static void open_runner(runner *self, char *const arguments[3]) {
    void *handle = dlopen(arguments[0], RTLD_NOW | RTLD_LOCAL);
    require(handle, dlerror());
    FOR_OURS(FIND)
    FOR_GGML(FIND)
    part *own = &self->part;
    // NOLINTNEXTLINE(cert-err34-c): bench_shapes.py wrote the numbers
    require(sscanf(arguments[2], "%d %d %d", &own->heads, &own->group, &own->queries) == 3,
            "a part is three numbers");
    require(self->kvs_attend || self->ggml_backend_cpu_init,
            "that library is neither kvskim nor a ggml with its CPU backend");
    if (self->kvs_attend) {
        open_ours(self, arguments[1]);
    } else {
        open_ggml(self, strcmp(arguments[1], "on") == 0);
    }
}

/* A model's weights leave no rows in the CPU's caches from one token to the next. */
static void take_turn(runner *self, const uint8_t *flushed) {
    const double begun = omp_get_wtime();
    size_t lines = 0;
#pragma omp parallel for reduction(+ : lines)
    for (size_t i = 0; i < FLUSHED_BYTES; i += KVS_CACHE_LINE) lines += flushed[i];
    require(lines == FLUSHED_BYTES / KVS_CACHE_LINE, "the flush missed some lines");
    self->overlapped = 0;
    const double start = omp_get_wtime();
    if (self->graph) {
        require(!self->ggml_backend_graph_compute(self->backend, self->graph), "ggml failed");
    } else {
        attend(self, self->store ? -1 : first_query(self->part), self->part.queries);
    }
    const double end = omp_get_wtime();
    self->seconds[self->turns++] = end - start - self->overlapped;
    self->spent += end - begun;
    if (!self->graph) take_back(self);
}

/* So that no runner is quick for doing something else. Stock sums values in f16. */
static void check_output(const float *own, const float *first) {
    double error = 0, size = 0;
    for (int i = 0; i < cell.value_width; i++) {
        error += (own[i] - first[i]) * (own[i] - first[i]);
        size += first[i] * first[i];
    }
    require(error < 0.1 * size, "two exact runners disagree");
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double lanes_of(part own) { return (double)own.heads * own.group * own.queries; }

int main(int argc, char **argv) {
    static runner runners[MOST_RUNNERS];
    runner *end = runners + (argc - 2) / 3;
    // NOLINTNEXTLINE(cert-err34-c): bench_shapes.py wrote the numbers
    require(argc % 3 == 2 && argc <= 2 + 3 * MOST_RUNNERS &&
                sscanf(argv[1], "%d %d %d %d %d %d %d %d %d %d %d %f %f %lf", &cell.whole.heads,
                       &cell.whole.group, &cell.whole.queries, &cell.key_width, &cell.value_width,
                       &cell.window, &cell.has_sinks, &cell.sequences, &cell.depth, &cell.quantised,
                       &cell.cores, &cell.spread, &cell.sink, &cell.seconds) == 14 &&
                cell.sequences <= MOST_SEQUENCES,
            "run this through bench_shapes.py");
    cell.cells = kvs_round_up(cell.depth + cell.whole.queries, CELL_PADDING);
    make_cache();
    make_queries();
    const uint8_t *flushed = memset(allocate(FLUSHED_BYTES), 1, FLUSHED_BYTES);
    for (runner *own = runners; own < end; own++) open_runner(own, argv + 2 + 3 * (own - runners));
    /* In no fixed order, since a runner gains from following one that has the same code. */
    uint64_t seed = 4;
    for (int turn = 0; turn < MOST_TURNS; turn++) {
        const size_t count = end - runners, start = random_next(&seed) % count;
        for (size_t i = 0; i < count; i++) {
            runner *own = &runners[(turn % 2 ? start + i : start + count - i) % count];
            if (own->spent < cell.seconds * (turn < 3 ? 4 : 1)) take_turn(own, flushed);
        }
    }
    const float *first = NULL;
    for (runner *own = runners; own < end; own++) {
        if (!first) first = own->checked;
        if (own->checked) check_output(own->checked, first);
        qsort(own->seconds, own->turns, sizeof *own->seconds, by_size);
        printf("%g\n",
               own->seconds[(own->turns - 1) / 2] * lanes_of(cell.whole) / lanes_of(own->part));
    }
    return EXIT_SUCCESS;
}
