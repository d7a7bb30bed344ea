#include "scene.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "numbers.h"
#include "random.h"

typedef struct mapping {
    struct mapping *next;
    uint8_t *start;
    size_t bytes;
} mapping;

void fail_at(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    abort();
}

/* Memory full of NaN that ends at an unmapped page, and has another before it. */
void *scene_guarded(scene *self, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE), inside = (bytes + page - 1) / page * page;
    mapping *map = malloc(sizeof *map);
    *map = (mapping){.next = self->mappings, .bytes = inside + 2 * page};
    self->mappings = map;
    map->start = mmap(NULL, map->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(!inside || mprotect(map->start + page, inside, PROT_READ | PROT_WRITE) == 0);
    memset(map->start + page, 0xFF, inside);
    return map->start + page + inside - bytes;
}

static shape with_defaults(shape s) {
    if (!s.key_width) s.key_width = 64;
    if (!s.value_width) s.value_width = s.key_width;
    if (!s.heads) s.heads = 1;
    if (!s.group) s.group = 1;
    if (!s.sequences) s.sequences = 1;
    if (s.values_in_keys) s.value_type = s.key_type;
    for (int i = 0; i < s.sequences; i++)
        s.queries[i] = s.queries[i] < 0 ? 0 : s.queries[i] ? s.queries[i] : 1;
    return s;
}

static const void *make_rows(scene *self, size_t row, size_t *block, size_t *token, size_t *head) {
    const size_t blocks = self->view.blocks, tokens = self->view.block_tokens,
                 heads = self->view.heads;
    const layout order = self->shape.layout;
    *token = order == TOKEN_MAJOR ? heads * row : row;
    *head = order == TOKEN_MAJOR ? row : tokens * row * (order == HEAD_MAJOR ? 1 : blocks);
    *block = tokens * row * (order == BLOCKS_INSIDE_HEADS ? 1 : heads);
    return scene_guarded(self, blocks * tokens * heads * row);
}

static void make_view(scene *self) {
    const shape *s = &self->shape;
    const int tokens = s->block_tokens ? s->block_tokens : self->positions;
    const int table_width = (self->positions + tokens - 1) / tokens;
    kvs_view *view = &self->view;
    *view = (kvs_view){.size = sizeof *view,
                       .key_type = s->key_type,
                       .value_type = s->value_type,
                       .key_width = s->key_width,
                       .value_width = s->value_width,
                       .blocks = table_width * s->sequences,
                       .block_tokens = tokens,
                       .heads = s->heads};
    view->keys = make_rows(self, row_bytes(s->key_type, s->key_width), &view->key_block_stride,
                           &view->key_token_stride, &view->key_head_stride);
    view->values =
        make_rows(self,
                  s->values_in_keys ? row_bytes(s->key_type, s->key_width)
                                    : row_bytes(s->value_type, s->value_width),
                  &view->value_block_stride, &view->value_token_stride, &view->value_head_stride);
    if (s->values_in_keys) view->values = view->keys;
    if (!s->block_tokens) return;

    int32_t *table = scene_guarded(self, view->blocks * sizeof *table);
    uint64_t order = s->seed;
    for (int i = 0; i < view->blocks; i++) {
        const int other = random_below(&order, i + 1);
        table[i] = table[other];
        table[other] = i;
    }
    self->batch.block_table = table;
    self->batch.table_width = table_width;
}

static float *random_floats(scene *self, size_t count, float offset, float spread) {
    float *numbers = scene_guarded(self, count * sizeof *numbers);
    for (size_t i = 0; i < count; i++) numbers[i] = offset + spread * random_signed(&self->random);
    return numbers;
}

static void make_batch(scene *self) {
    const shape *s = &self->shape;
    kvs_batch *batch = &self->batch;
    batch->size = sizeof *batch;
    batch->sequences = s->sequences;
    batch->lengths = s->lengths;
    batch->query_counts = s->queries;
    batch->query_heads = s->heads * s->group;
    batch->scale = 1 / sqrtf((float)s->key_width);
    batch->softcap = s->softcap;
    batch->bidirectional = s->bidirectional;
    batch->sliding_window = s->sliding_window;
    const size_t rows = (size_t)self->total_queries * batch->query_heads;
    batch->queries = self->queries = random_floats(self, rows * s->key_width, 0, 6);
    batch->query_head_stride = s->key_width * sizeof(float);
    batch->query_stride = batch->query_heads * batch->query_head_stride;
    if (s->sinks) batch->sinks = random_floats(self, batch->query_heads, 0, 8);
    if (s->alibi) batch->alibi_slopes = random_floats(self, batch->query_heads, 0.05F, 0.04F);
    if (s->masked) {
        batch->mask_type = s->mask_type;
        batch->mask_stride = row_bytes(s->mask_type, self->positions);
        const size_t bytes = self->total_queries * batch->mask_stride;
        batch->mask = memset(scene_guarded(self, bytes), 0, bytes);
    }
    self->out = scene_guarded(self, rows * s->value_width * sizeof(float));
    self->lse = scene_guarded(self, rows * sizeof(float));
}

int64_t scene_slot(const scene *self, int sequence, int position) {
    const int tokens = self->view.block_tokens;
    const int32_t *table = self->batch.block_table;
    const int64_t block =
        table ? table[sequence * self->batch.table_width + position / tokens] : sequence;
    return block * tokens + position % tokens;
}

static uint8_t *key_row(const scene *self, int sequence, int position, int head) {
    const kvs_view *view = &self->view;
    const int64_t slot = scene_slot(self, sequence, position);
    return (uint8_t *)view->keys + slot / view->block_tokens * view->key_block_stride +
           slot % view->block_tokens * view->key_token_stride + head * view->key_head_stride;
}

static uint8_t *value_row(const scene *self, int sequence, int position, int head) {
    const kvs_view *view = &self->view;
    const int64_t slot = scene_slot(self, sequence, position);
    return (uint8_t *)view->values + slot / view->block_tokens * view->value_block_stride +
           slot % view->block_tokens * view->value_token_stride + head * view->value_head_stride;
}

static void write_row(scene *self, kvs_type type, int width, float offset, float spread,
                      uint8_t *row) {
    float numbers[KVS_MAX_WIDTH];
    for (int i = 0; i < width; i++) numbers[i] = offset + spread * random_signed(&self->random);
    encode_row(type, numbers, width, row);
}

static void write_token(scene *self, int sequence, int position, float offset) {
    const shape *s = &self->shape;
    for (int head = 0; head < s->heads; head++) {
        write_row(self, s->value_type, s->value_width, offset, 1,
                  value_row(self, sequence, position, head));
        write_row(self, s->key_type, s->key_width, offset, 1,
                  key_row(self, sequence, position, head));
    }
}

scene *scene_new(shape wanted) {
    scene *self = calloc(1, sizeof *self);
    self->shape = with_defaults(wanted);
    self->random = wanted.seed;
    self->positions = 1;
    for (int i = 0; i < self->shape.sequences; i++) {
        self->total_queries += self->shape.queries[i];
        if (wanted.lengths[i] > self->positions) self->positions = wanted.lengths[i];
    }
    make_view(self);
    make_batch(self);
    REQUIRE(kvs_context_create(NULL, &self->context) == KVS_OK);
    REQUIRE(kvs_index_create(self->context, self->view.blocks, self->view.block_tokens,
                             &self->index) == KVS_OK);
    for (int sequence = 0; sequence < self->shape.sequences; sequence++) {
        for (int position = 0; position < wanted.lengths[sequence]; position++) {
            write_token(self, sequence, position, 0);
            const int64_t slot = scene_slot(self, sequence, position);
            REQUIRE(kvs_index_update(self->context, self->index, &slot, 1) == KVS_OK);
        }
    }
    return self;
}

void scene_free(scene *self) {
    for (mapping *map = self->mappings, *next; map; map = next) {
        next = map->next;
        munmap(map->start, map->bytes);
        free(map);
    }
    kvs_context_free(self->context);
    kvs_index_free(self->index);
    free(self);
}

void scene_set_key(scene *self, int sequence, int position, int head, const float *numbers) {
    encode_row(self->view.key_type, numbers, self->view.key_width,
               key_row(self, sequence, position, head));
}

void scene_set_value(scene *self, int sequence, int position, int head, const float *numbers) {
    encode_row(self->view.value_type, numbers, self->view.value_width,
               value_row(self, sequence, position, head));
}

void scene_fill_key(scene *self, int sequence, int position, int head, float number) {
    write_row(self, self->view.key_type, self->view.key_width, number, 0,
              key_row(self, sequence, position, head));
}

void scene_fill_value(scene *self, int sequence, int position, int head, float number) {
    write_row(self, self->view.value_type, self->view.value_width, number, 0,
              value_row(self, sequence, position, head));
}

void scene_redraw(scene *self, int sequence, int position) {
    write_token(self, sequence, position, 0);
}

void scene_poison(scene *self, int sequence, int position) {
    write_token(self, sequence, position, NAN);
}

static uint8_t *mask_row(const scene *self, int query) {
    return (uint8_t *)self->batch.mask + query * self->batch.mask_stride;
}

void scene_set_mask(scene *self, int query, int position, float bias) {
    const kvs_type type = self->batch.mask_type;
    encode_row(type, &bias, 1, mask_row(self, query) + row_bytes(type, position));
}

void scene_fill_queries(scene *self, float number) {
    const int count = self->total_queries * self->batch.query_heads * self->view.key_width;
    for (int i = 0; i < count; i++) self->queries[i] = number;
}

double scene_key(const scene *self, int sequence, int position, int head, int column) {
    return decode_number(self->view.key_type, key_row(self, sequence, position, head), column);
}

kvs_status scene_try(scene *self, const char *text) {
    const size_t rows = (size_t)self->total_queries * self->shape.heads * self->shape.group;
    memset(self->out, 0xFF, rows * self->shape.value_width * sizeof(float));
    memset(self->lse, 0xFF, rows * sizeof(float));
    kvs_policy *policy = NULL;
    kvs_status status = kvs_policy_parse(self->context, text, &policy);
    if (!status)
        status = kvs_attend(self->context, policy, self->index, &self->view, &self->batch,
                            self->out, self->lse);
    kvs_policy_free(policy);
    return status;
}

/* ---- The oracle ---- */

static int locate(const scene *self, int query, int *own_position) {
    int sequence = 0;
    for (; query >= self->shape.queries[sequence]; sequence++)
        query -= self->shape.queries[sequence];
    *own_position = self->shape.lengths[sequence] - self->shape.queries[sequence] + query;
    return sequence;
}

static double bias_of(const scene *self, int query, int own_position, int position) {
    if (self->batch.mask)
        return decode_number(self->batch.mask_type, mask_row(self, query), position);
    if (position > own_position && !self->batch.bidirectional) return -INFINITY;
    const int window = self->batch.sliding_window;
    if (window && own_position - position >= window) return -INFINITY;
    return self->batch.alibi_slopes ? -abs(own_position - position) : 0;
}

/* *magnitude gets the largest sum of |terms| of a logit, which its rounding error scales with. */
static double weigh(const scene *self, int query, int head, double *weights, double *magnitude) {
    const kvs_batch *batch = &self->batch;
    const int width = self->view.key_width, kv_head = head / self->shape.group;
    const float *q = self->queries + ((size_t)query * batch->query_heads + head) * width;
    int own_position;
    const int sequence = locate(self, query, &own_position);
    const double sink = batch->sinks ? batch->sinks[head] : -INFINITY;
    double top = sink;
    float peak = 0; /* not a double, on which GCC 12 for Arm crashes */
    for (int i = 0; i < width; i++) peak = fmaxf(peak, fabsf(batch->scale * q[i]));
    *magnitude = 0;
    for (int position = 0; position < self->positions; position++) {
        weights[position] = -INFINITY;
        if (position >= batch->lengths[sequence]) continue;
        double bias = bias_of(self, query, own_position, position), logit = 0, terms = 0;
        if (bias == -INFINITY || (self->reads && !self->reads(self, kv_head, position))) continue;
        const uint8_t *key = key_row(self, sequence, position, kv_head);
        for (int i = 0; i < width; i++) {
            const double number = decode_number(self->view.key_type, key, i);
            const double term = (double)batch->scale * q[i] * number;
            logit += term;
            terms += fabs(term);
            /* Against quantised keys, a query is rounded to 16 bits of its largest number. */
            if (is_quantised(self->view.key_type))
                terms += 0x1p-19 / FLT_EPSILON * peak * fabs(number);
        }
        if (batch->softcap > 0) logit = batch->softcap * tanh(logit / batch->softcap);
        if (batch->alibi_slopes) bias *= batch->alibi_slopes[head];
        weights[position] = logit + bias;
        top = fmax(top, weights[position]);
        *magnitude = fmax(*magnitude, terms + fabs(bias) + batch->softcap);
    }
    double sum = top == -INFINITY ? 0 : exp(sink - top);
    for (int i = 0; i < self->positions; i++)
        sum += weights[i] = top == -INFINITY ? 0 : exp(weights[i] - top);
    for (int i = 0; sum > 0 && i < self->positions; i++) weights[i] /= sum;
    return top + log(sum);
}

double oracle_weights(const scene *self, int query, int head, double *weights) {
    return weigh(self, query, head, weights, &(double){0});
}

static bool head_matches(const scene *self, int query, int head, double *weights, bool explain) {
    const int width = self->view.value_width, sequence = locate(self, query, &(int){0});
    const size_t row = (size_t)query * self->batch.query_heads + head;
    double magnitude;
    const double lse = weigh(self, query, head, weights, &magnitude);
    const double tolerance = FLT_EPSILON * (16 + 2 * magnitude) + self->logit_slack;
    if (self->lse[row] != lse && !(fabs(self->lse[row] - lse) <= tolerance)) {
        if (explain)
            fprintf(stderr, "query %d head %d: lse %.9g, want %.9g\n", query, head, self->lse[row],
                    lse);
        return false;
    }
    for (int column = 0; column < width; column++) {
        double want = 0, size = 0;
        for (int position = 0; position < self->positions; position++) {
            if (weights[position] == 0) continue;
            const uint8_t *value = value_row(self, sequence, position, head / self->shape.group);
            const double term =
                weights[position] * decode_number(self->view.value_type, value, column);
            want += term;
            size += fabs(term);
        }
        const float got = self->out[row * width + column];
        /* Against quantised values, which are below 1 here, weights are rounded to 16 bits. */
        const double slack = is_quantised(self->view.value_type) ? 0x1p-13 : 1e-30;
        if (fabs(got - want) <= (tolerance + self->rounding) * size + slack + self->value_slack)
            continue; /* NaN fails */
        if (explain)
            fprintf(stderr, "query %d head %d column %d: %.9g, want %.9g\n", query, head, column,
                    got, want);
        return false;
    }
    return true;
}

bool scene_matches(const scene *self, bool explain) {
    double *weights = malloc(self->positions * sizeof *weights);
    bool matches = true;
    for (int query = 0; matches && query < self->total_queries; query++) {
        for (int head = 0; matches && head < self->batch.query_heads; head++)
            matches = head_matches(self, query, head, weights, explain);
    }
    free(weights);
    return matches;
}
