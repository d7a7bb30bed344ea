/* Times a decode step of each policy in this library and in another build of it, turn by turn on
 * the same rows. Then times this one's pack against its dense, and models how its step would scale
 * to 64 cores.
 *
 * usage: bench_steps OUR_LIBRARY OTHER_LIBRARY [WORD [ROWS]]
 *
 * WORD picks the lines that hold it. The rows are made up, but for those of a file from
 * record_rows. */
#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "kernels/half.h"
#include "kvskim.h"
#include "random.h"
#include "recorded.h"

enum {
    LAYERS = 4,
    MOST_LAYERS = 64,
    TURNS = 101,
    CORES = 64,
    MOST_PHASES = 32 * LAYERS,
    PROMPT_QUERIES = 32,
    LATENT_DIM = 576,
    SINK_KEY = 64,
    FLUSHED_BYTES = 96 << 20
};

// clang-format off
#define FOR_CALLS(X)                                                                               \
    X(context_create) X(context_free) X(context_error) X(context_set_threads)                      \
    X(context_take_counters) X(policy_parse) X(policy_describe) X(policy_free) X(index_create)     \
    X(index_free) X(attend) X(store_create) X(store_append) X(store_attend) X(store_evict)         \
    X(store_free)
// clang-format on
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name
#define MEMBER(name) __typeof__(kvs_##name) *name;
typedef struct library {
    FOR_CALLS(MEMBER)
} library;

typedef struct shape {
    int heads, group, dim, rows; /* LATENT_DIM makes it MLA's */
} shape;

/* A cache laid out as llama.cpp's is. */
typedef struct cache {
    shape shape;
    int layers;
    uint16_t *numbers;
    float *queries, *out; /* [layers][PROMPT_QUERIES][query heads][dim], and one layer's */
    kvs_view views[MOST_LAYERS];
} cache;

typedef struct bench_case {
    const char *policy;
    float spread; /* the standard deviation of the logits, or 0 for recorded queries */
    float sink;   /* the first token's logit */
    int drafts;
} bench_case;

typedef struct runner {
    const library *calls;
    const cache *cache;
    kvs_context *context;
    kvs_policy *policy;
    kvs_index *indexes[MOST_LAYERS];
    kvs_store *store;
} runner;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *numbers, int count) {
    qsort(numbers, count, sizeof *numbers, by_size);
    return numbers[count / 2];
}

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "bench_steps: %s\n", message);
    exit(EXIT_FAILURE);
}

static library load(const char *path) {
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    require(handle, dlerror());
#define FIND(name) .name = dlsym(handle, "kvs_" #name),
    return (library){FOR_CALLS(FIND)};
}

static size_t query_floats(shape own) { return (size_t)own.heads * own.group * own.dim; }
static size_t side_numbers(shape own) { return (size_t)own.rows * own.heads * own.dim; }

static cache cache_of(shape own, int layers) {
    const size_t token_bytes = sizeof(uint16_t) * own.heads * own.dim;
    const size_t bytes = token_bytes * own.rows * 2 * layers + FLUSHED_BYTES;
    const size_t floats = PROMPT_QUERIES * query_floats(own);
    const bool latent = own.dim == LATENT_DIM;
    cache self = {own, layers, .numbers = aligned_alloc(2 << 20, bytes)};
    self.queries = calloc((layers + 1) * floats, sizeof(float));
    require(self.numbers && self.queries, "out of memory");
    self.out = self.queries + layers * floats;
    madvise(self.numbers, bytes, MADV_HUGEPAGE); /* as the plug-in does */
    memset(self.numbers, 1, FLUSHED_BYTES);
    for (size_t layer = 0; layer < (size_t)layers; layer++) {
        const uint16_t *keys = self.numbers + FLUSHED_BYTES / 2 + 2 * layer * side_numbers(own);
        self.views[layer] = (kvs_view){.size = sizeof(kvs_view),
                                       .keys = keys,
                                       .values = latent ? keys : keys + side_numbers(own),
                                       .key_token_stride = token_bytes,
                                       .key_head_stride = token_bytes / own.heads,
                                       .value_token_stride = token_bytes,
                                       .value_head_stride = token_bytes / own.heads,
                                       .key_type = KVS_F16,
                                       .value_type = KVS_F16,
                                       .key_width = own.dim,
                                       .value_width = latent ? own.dim - 64 : own.dim,
                                       .blocks = 1,
                                       .block_tokens = own.rows,
                                       .heads = own.heads};
    }
    return self;
}

static cache made_up(shape own) {
    const cache self = cache_of(own, LAYERS);
    uint16_t halves[1 << 16], *numbers = (uint16_t *)self.views->keys;
    uint64_t seed = 1;
    for (int i = 0; i < 1 << 16; i++) halves[i] = kvs_to_half(random_signed(&seed));
    for (size_t i = 0; i < side_numbers(own) * 2 * LAYERS; i++)
        numbers[i] = halves[(uint16_t)random_next(&seed)];
    for (int i = 0; i < LAYERS * own.heads; i++)
        ((uint16_t *)self.views[i / own.heads].keys)[(size_t)i % own.heads * own.dim] =
            kvs_to_half(SINK_KEY);
    return self;
}

/* The layers at the file's first depth. The queries take the model's scale. */
static cache recorded(const char *path) {
    FILE *file = fopen(path, "rbe");
    recorded_call call;
    require(file && fread(&call, sizeof call, 1, file) == 1 && call.mark == RECORDED_MARK,
            "that is no file of this build's record_rows");
    const shape own = {call.heads, call.query_heads / call.heads, call.width, call.tokens};
    const size_t floats = PROMPT_QUERIES * query_floats(own), numbers = 2 * side_numbers(own);
    const size_t skipped = (RECORDED_QUERIES * query_floats(own) - floats) * sizeof(float);
    cache self = cache_of(own, MOST_LAYERS);
    self.layers = 0;
    do {
        float *queries = self.queries + self.layers * floats;
        require(fread((void *)self.views[self.layers].keys, 2, numbers, file) == numbers &&
                    !fseek(file, (long)skipped, SEEK_CUR) &&
                    fread(queries, sizeof *queries, floats, file) == floats,
                "the rows' file is cut short");
        for (size_t i = 0; i < floats; i++) queries[i] *= call.scale * sqrtf((float)own.dim);
    } while (++self.layers < MOST_LAYERS && fread(&call, sizeof call, 1, file) == 1 &&
             call.tokens == own.rows);
    fclose(file);
    return self;
}

static void cache_free(cache *self) {
    free(self->numbers);
    free(self->queries);
    *self = (cache){0};
}

/* Keys and these have a mean square of 1/3. */
static void draw_queries(const cache *self, bench_case own, uint64_t seed) {
    const int dim = self->shape.dim;
    for (float *query = self->queries; own.spread && query < self->out; query += dim) {
        query[0] = own.sink * sqrtf((float)dim) / SINK_KEY;
        for (int i = 1; i < dim; i++) query[i] = 3 * own.spread * random_signed(&seed);
    }
}

static void check(const runner *self, kvs_status status) {
    if (status) require(false, self->calls->context_error(self->context));
}

/* Of the layer's queries, these many before the `later` last. */
static void attend(const runner *self, int layer, int32_t queries, int later) {
    const cache *rows = self->cache;
    const shape *own = &rows->shape;
    const size_t first = (layer + 1) * PROMPT_QUERIES - later - queries;
    const kvs_batch batch = {.size = sizeof batch,
                             .queries = rows->queries + first * query_floats(*own),
                             .query_stride = sizeof(float) * query_floats(*own),
                             .query_head_stride = sizeof(float) * own->dim,
                             .lengths = &own->rows,
                             .query_counts = &queries,
                             .sequences = 1,
                             .query_heads = own->heads * own->group,
                             .scale = 1 / sqrtf((float)own->dim)};
    check(self, self->store ? self->calls->store_attend(self->context, self->store, layer, &batch,
                                                        rows->out, NULL)
                            : self->calls->attend(self->context, self->policy, self->indexes[layer],
                                                  &rows->views[layer], &batch, rows->out, NULL));
}

/* Has read the end of a prompt, and evicted or packed if the policy does. */
static runner runner_new(const library *calls, const cache *rows, const char *policy,
                         const kvs_context_options *options) {
    runner self = {.calls = calls, .cache = rows};
    kvs_policy_info info = {.size = sizeof info};
    require(!calls->context_create(options, &self.context), "out of memory");
    check(&self, calls->policy_parse(self.context, policy, &self.policy));
    check(&self, calls->policy_describe(self.context, self.policy, &info));
    if (info.evicts || info.packs)
        check(&self, calls->store_create(self.context, self.policy, rows->layers, &self.store));
    for (int layer = 0, count = rows->shape.rows; layer < rows->layers; layer++) {
        check(&self, self.store
                         ? calls->store_append(self.context, self.store, layer, &rows->views[layer],
                                               NULL, count)
                         : calls->index_create(self.context, 1, count, &self.indexes[layer]));
        attend(&self, layer, PROMPT_QUERIES, 0);
        if (self.store) check(&self, calls->store_evict(self.context, self.store, layer, NULL));
    }
    return self;
}

static void runner_free(const runner *self) {
    for (int layer = 0; layer < MOST_LAYERS; layer++) self->calls->index_free(self->indexes[layer]);
    self->calls->store_free(self->store);
    self->calls->policy_free(self->policy);
    self->calls->context_free(self->context);
}

/* A model's weights leave no rows in the CPU's caches from one token to the next. */
static double time_step(const runner *self, int queries, int later, double *share_read) {
    const uint64_t *flushed = (const uint64_t *)self->cache->numbers;
    uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum)
    for (size_t i = 0; i < FLUSHED_BYTES / sizeof sum; i += 8) sum += flushed[i];
    require(sum, "the rows are empty");
    kvs_counters counters = {.size = sizeof counters};
    check(self, self->calls->context_take_counters(self->context, &counters));
    const double start = now();
    for (int layer = 0; layer < self->cache->layers; layer++) attend(self, layer, queries, later);
    const double seconds = (now() - start) / self->cache->layers;
    check(self, self->calls->context_take_counters(self->context, &counters));
    *share_read = (double)counters.bytes_read / fmax((double)counters.bytes_dense, 1);
    return seconds;
}

static void compare(const library calls[2], const cache *rows, bench_case own, const char *rival) {
    enum { PLACES = PROMPT_QUERIES / 2 }; /* that the steps' queries are taken from in turn */
    double seconds[2][TURNS], ratios[TURNS], first[2], shares[2];
    draw_queries(rows, own, 0);
    const runner both[] = {runner_new(&calls[0], rows, own.policy, NULL),
                           runner_new(&calls[1], rows, rival, NULL)};
    for (int i = 0; i < 2; i++) first[i] = time_step(&both[i], 1 + own.drafts, 0, &shares[i]);
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % PLACES == 0) draw_queries(rows, own, turn + 1);
        for (int i = turn; i < turn + 2; i++)
            seconds[i % 2][turn] =
                time_step(&both[i % 2], 1 + own.drafts, turn % PLACES, &shares[i % 2]);
        ratios[turn] = seconds[0][turn] / seconds[1][turn];
    }
    for (int i = 0; i < 2; i++) {
        const double typical = median(seconds[i], TURNS);
        printf(" %8.0f %4.0f%% %6.1f", typical * 1e6, 100 * shares[i], first[i] / typical);
        runner_free(&both[i]);
    }
    printf(" %6.2f\n", median(ratios, TURNS));
}

/* One step's phases in all layers, each worker's time in each turn. */
typedef struct phases {
    double seconds[MOST_PHASES][CORES][TURNS], total;
    int count, turn;
} phases;

static void run_in_turn(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job) {
    phases *timed = user;
    require(timed->count < MOST_PHASES, "too many phases");
    double times[CORES + 1] = {now()};
    for (int i = 0; i < count; i++) {
        work(job, i);
        times[i + 1] = now();
    }
    for (int i = 0; i < count; i++)
        timed->seconds[timed->count][i][timed->turn] = times[i + 1] - times[i];
    timed->count++;
    timed->total += now() - times[0];
}

/* A step takes its serial time and each phase's slowest worker. The same step is repeated, and a
 * worker's time is its median, so that an interrupt is not taken for uneven work. */
static void model(const library *calls, const cache *rows, bench_case given) {
    phases *timed = calloc(1, sizeof *timed);
    require(timed, "out of memory");
    const kvs_context_options options = {sizeof options, timed, .parallel_for = run_in_turn};
    draw_queries(rows, given, 0);
    const runner own = runner_new(calls, rows, given.policy, &options);
    double alone[TURNS], serial[TURNS], share;
    memset(timed, 0, sizeof *timed);
    for (; timed->turn < TURNS; timed->turn++) {
        check(&own, calls->context_set_threads(own.context, 1));
        alone[timed->turn] = time_step(&own, 1, 0, &share);
        check(&own, calls->context_set_threads(own.context, CORES));
        timed->total = timed->count = 0;
        serial[timed->turn] = time_step(&own, 1, 0, &share);
        serial[timed->turn] -= timed->total / LAYERS;
    }
    double many = median(serial, TURNS);
    for (int phase = 0; phase < timed->count; phase++) {
        double slowest = 0;
        for (int i = 0; i < CORES; i++)
            slowest = fmax(slowest, median(timed->seconds[phase][i], TURNS));
        many += slowest / LAYERS;
    }
    printf(" %8.0f %8.0f %6.1f\n", median(alone, TURNS) * 1e6, many * 1e6,
           median(alone, TURNS) / many);
    runner_free(&own);
    free(timed);
}

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

typedef struct bench {
    library calls[2];
    const char *word;
    cache rows;
} bench;

/* If the word picks this line, it has rows of that shape. */
static bool begins_line(bench *run, const char *kind, shape wanted, bench_case own) {
    char line[128];
    snprintf(line, sizeof line, "%-5s %2dx%-2dx%-3d %6d %2dq %-28s %4g %4g", kind, wanted.heads,
             wanted.group, wanted.dim, wanted.rows, 1 + own.drafts, own.policy, own.spread,
             own.sink);
    if (!strstr(line, run->word)) return false;
    printf("%s", line);
    if (memcmp(&run->rows.shape, &wanted, sizeof wanted) != 0) {
        cache_free(&run->rows);
        run->rows = made_up(wanted);
    }
    return true;
}

static void compare_pack(bench *run, shape wanted, bench_case own, bool with_other) {
    if (with_other && begins_line(run, "other", wanted, own))
        compare(run->calls, &run->rows, own, "pack");
    if (begins_line(run, "dense", wanted, own))
        compare((library[]){*run->calls, *run->calls}, &run->rows, own, "dense");
}

static void time_pack(bench *run, const char *path) {
    static const shape short_shapes[] = {{2, 8, 256, 2048}, {16, 1, 96, 2048}, {4, 8, 64, 2048},
                                         {1, 8, 512, 2048}, {8, 4, 128, 2048}, {8, 8, 64, 2048}};
    static const shape smollm3 = {4, 4, 128, 32768};
    printf("\nOur pack over the other's pack, or over our dense.\n");
    if (path) {
        cache_free(&run->rows);
        run->rows = recorded(path);
        compare_pack(run, run->rows.shape, (bench_case){.policy = "pack"}, true);
        compare_pack(run, run->rows.shape, (bench_case){.policy = "pack,skip=0"}, true);
        cache_free(&run->rows);
    }
    /* Beside this sink, a step reads about a third of the values, as it does in SmolLM3-3B. */
    compare_pack(run, smollm3, (bench_case){"pack", 2, .sink = 16}, true);
    compare_pack(run, smollm3, (bench_case){"pack", .spread = 0.5F}, true);
    for (int i = 0; i < COUNT(short_shapes); i++) {
        for (int queries = 1; queries <= 16; queries *= 4)
            compare_pack(run, short_shapes[i], (bench_case){"pack", 0.5F, 0, queries - 1}, false);
    }
}

int main(int argc, char **argv) {
    static const shape shapes[] = {
        {4, 4, 64, 8192}, {8, 4, 128, 32768}, {1, 16, LATENT_DIM, 16384}};
    static const bench_case cases[] = {
        {"dense", .spread = 4},   {"moira,gamma=0.3", .spread = 1},
        {"quest", .spread = 4},   {"skim", .spread = 4},
        {"skim", .spread = 3},    {"skim", .spread = 2},
        {"skim", .spread = 0.5F}, {"skim,certify=0.05", .spread = 7},
        {"snapkv", .spread = 4},  {"snapkv,heads=adaptive", .spread = 4},
        {"h2o", .spread = 4},     {"knorm,budget=512,recall=skim", .spread = 5},
        {"vestige", .spread = 4}};
    require(argc >= 3 && argc <= 5, "usage: bench_steps OUR_LIBRARY OTHER_LIBRARY [WORD [ROWS]]");
    bench run = {{load(argv[1]), load(argv[2])}, .word = argc > 3 ? argv[3] : ""};
    setvbuf(stdout, NULL, _IONBF, 0);
    printf("KV heads x group x head_dim, rows, queries, policy, spread of the logits, the sink's "
           "logit.\n"
           "Then for each side: microseconds, bytes read, and the first step over a later one.\n"
           "Last, ours over theirs.\n");
    for (const shape *wanted = shapes; wanted < shapes + COUNT(shapes); wanted++) {
        for (const bench_case *own = cases; own < cases + COUNT(cases); own++) {
            const bool latent = strcmp(own->policy, "vestige") == 0;
            if ((own == cases || latent == (wanted->dim == LATENT_DIM)) &&
                begins_line(&run, "step", *wanted, *own))
                compare(run.calls, &run.rows, *own, own->policy);
        }
    }
    time_pack(&run, argc > 4 ? argv[4] : NULL);
    printf(
        "\nA model, not a measurement: microseconds on one core and on %d ideal ones, and the "
        "gain.\n"
        "Tasks are timed on one core. Barriers and the limit of memory bandwidth are left out.\n",
        CORES);
    for (int heads = 8; heads >= 2; heads /= 4) {
        for (const bench_case *own = cases; own < cases + 4; own++) {
            if (begins_line(&run, "model", (shape){heads, 4, 128, 32768}, *own))
                model(run.calls, &run.rows, *own);
        }
    }
    cache_free(&run.rows);
    return EXIT_SUCCESS;
}
