/* Times a decode step of each policy in this library and in another build of it, turn by turn on
 * the same made-up rows. Then models how this one's step would scale to 64 cores.
 *
 * usage: bench_steps OUR_LIBRARY OTHER_LIBRARY [WORD]      WORD picks the lines that hold it */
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

enum {
    LAYERS = 4,
    TURNS = 101,
    CORES = 64,
    MOST_PHASES = 32 * LAYERS,
    PROMPT_QUERIES = 32,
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

/* A cache laid out as llama.cpp's is. With one KV head it is an MLA cache. */
typedef struct cache {
    int heads, group, dim, rows;
    uint16_t *numbers;
    size_t bytes;
    float *queries, *out;
    kvs_view views[LAYERS];
} cache;

typedef struct runner {
    const library *calls;
    const cache *cache;
    kvs_context *context;
    kvs_policy *policy;
    kvs_index *indexes[LAYERS];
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

static cache cache_new(int heads, int group, int dim, int rows) {
    const size_t token_bytes = sizeof(uint16_t) * heads * dim, side_bytes = token_bytes * rows;
    const size_t floats = (size_t)PROMPT_QUERIES * heads * group * dim;
    cache self = {heads, group, dim, rows, .bytes = side_bytes * 2 * LAYERS + FLUSHED_BYTES};
    self.numbers = aligned_alloc(2 << 20, self.bytes);
    self.queries = calloc(2 * floats, sizeof(float));
    require(self.numbers && self.queries, "out of memory");
    self.out = self.queries + floats;
    madvise(self.numbers, self.bytes, MADV_HUGEPAGE); /* as the plug-in does */
    uint16_t halves[1 << 16];
    uint64_t seed = 1;
    for (int i = 0; i < 1 << 16; i++) halves[i] = kvs_to_half(random_signed(&seed));
    for (size_t i = 0; i < self.bytes / sizeof *self.numbers; i++)
        self.numbers[i] = halves[(uint16_t)random_next(&seed)];
    for (size_t layer = 0; layer < LAYERS; layer++) {
        const uint8_t *keys =
            (const uint8_t *)self.numbers + FLUSHED_BYTES + 2 * layer * side_bytes;
        self.views[layer] = (kvs_view){.size = sizeof(kvs_view),
                                       .keys = keys,
                                       .values = heads > 1 ? keys + side_bytes : keys,
                                       .key_token_stride = token_bytes,
                                       .key_head_stride = token_bytes / heads,
                                       .value_token_stride = token_bytes,
                                       .value_head_stride = token_bytes / heads,
                                       .key_type = KVS_F16,
                                       .value_type = KVS_F16,
                                       .key_width = dim,
                                       .value_width = heads > 1 ? dim : dim - 64,
                                       .blocks = 1,
                                       .block_tokens = rows,
                                       .heads = heads};
    }
    return self;
}

/* `spread` is the standard deviation of the logits. Keys and these have a mean square of 1/3. */
static void draw_queries(const cache *self, float spread, uint64_t seed) {
    for (float *query = self->queries; query < self->out; query++)
        *query = 3 * spread * random_signed(&seed);
}

static void check(const runner *self, kvs_status status) {
    if (status) require(false, self->calls->context_error(self->context));
}

static void attend(const runner *self, int layer, int32_t queries) {
    const cache *rows = self->cache;
    const kvs_batch batch = {.size = sizeof batch,
                             .queries = rows->queries,
                             .query_stride = sizeof(float) * rows->heads * rows->group * rows->dim,
                             .query_head_stride = sizeof(float) * rows->dim,
                             .lengths = &rows->rows,
                             .query_counts = &queries,
                             .sequences = 1,
                             .query_heads = rows->heads * rows->group,
                             .scale = 1 / sqrtf((float)rows->dim)};
    check(self, self->store ? self->calls->store_attend(self->context, self->store, layer, &batch,
                                                        rows->out, NULL)
                            : self->calls->attend(self->context, self->policy, self->indexes[layer],
                                                  &rows->views[layer], &batch, rows->out, NULL));
}

/* Has read the end of a prompt, and evicted if the policy does. */
static runner runner_new(const library *calls, const cache *rows, const char *policy,
                         const kvs_context_options *options) {
    runner self = {.calls = calls, .cache = rows};
    kvs_policy_info info = {.size = sizeof info};
    require(!calls->context_create(options, &self.context), "out of memory");
    check(&self, calls->policy_parse(self.context, policy, &self.policy));
    check(&self, calls->policy_describe(self.context, self.policy, &info));
    if (info.evicts)
        check(&self, calls->store_create(self.context, self.policy, LAYERS, &self.store));
    for (int layer = 0; layer < LAYERS; layer++) {
        check(&self, self.store
                         ? calls->store_append(self.context, self.store, layer, &rows->views[layer],
                                               NULL, rows->rows)
                         : calls->index_create(self.context, 1, rows->rows, &self.indexes[layer]));
        attend(&self, layer, PROMPT_QUERIES);
        if (self.store) check(&self, calls->store_evict(self.context, self.store, layer, NULL));
    }
    return self;
}

static void runner_free(const runner *self) {
    for (int layer = 0; layer < LAYERS; layer++) self->calls->index_free(self->indexes[layer]);
    self->calls->store_free(self->store);
    self->calls->policy_free(self->policy);
    self->calls->context_free(self->context);
}

/* A model's weights leave no rows in the CPU's caches from one token to the next. */
static double time_step(const runner *self, double *share_read) {
    const uint64_t *flushed = (const uint64_t *)self->cache->numbers;
    uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum)
    for (size_t i = 0; i < FLUSHED_BYTES / sizeof sum; i += 8) sum += flushed[i];
    require(sum, "the rows are empty");
    kvs_counters counters = {.size = sizeof counters};
    check(self, self->calls->context_take_counters(self->context, &counters));
    const double start = now();
    for (int layer = 0; layer < LAYERS; layer++) attend(self, layer, 1);
    const double seconds = (now() - start) / LAYERS;
    check(self, self->calls->context_take_counters(self->context, &counters));
    *share_read = (double)counters.bytes_read / (double)counters.bytes_dense;
    return seconds;
}

static void compare(const library calls[2], const cache *rows, const char *policy, float spread) {
    double seconds[2][TURNS], ratios[TURNS], first[2], shares[2];
    draw_queries(rows, spread, 0);
    const runner both[] = {runner_new(&calls[0], rows, policy, NULL),
                           runner_new(&calls[1], rows, policy, NULL)};
    for (int i = 0; i < 2; i++) first[i] = time_step(&both[i], &shares[i]);
    for (int turn = 0; turn < TURNS; turn++) {
        draw_queries(rows, spread, turn + 1);
        for (int i = turn; i < turn + 2; i++)
            seconds[i % 2][turn] = time_step(&both[i % 2], &shares[i % 2]);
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
static void model(const library *calls, const cache *rows, const char *policy, float spread) {
    phases *timed = calloc(1, sizeof *timed);
    require(timed, "out of memory");
    const kvs_context_options options = {sizeof options, timed, .parallel_for = run_in_turn};
    draw_queries(rows, spread, 0);
    const runner own = runner_new(calls, rows, policy, &options);
    double alone[TURNS], serial[TURNS], share;
    memset(timed, 0, sizeof *timed);
    for (; timed->turn < TURNS; timed->turn++) {
        check(&own, calls->context_set_threads(own.context, 1));
        alone[timed->turn] = time_step(&own, &share);
        check(&own, calls->context_set_threads(own.context, CORES));
        timed->total = timed->count = 0;
        serial[timed->turn] = time_step(&own, &share);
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

typedef struct bench_case {
    const char *policy;
    float spread;
} bench_case;

static bool begins_line(const cache *rows, bench_case own, const char *kind, const char *word) {
    char line[128];
    snprintf(line, sizeof line, "%-5s %2dx%-2dx%-3d %6d %-28s %4g", kind, rows->heads, rows->group,
             rows->dim, rows->rows, own.policy, own.spread);
    if (strstr(line, word)) printf("%s", line);
    return strstr(line, word);
}

int main(int argc, char **argv) {
    static const int shapes[][4] = {{4, 4, 64, 8192}, {8, 4, 128, 32768}, {1, 16, 576, 16384}};
    static const bench_case cases[] = {{"dense", 4},   {"moira,gamma=0.3", 1},
                                       {"quest", 4},   {"skim", 4},
                                       {"skim", 3},    {"skim", 2},
                                       {"skim", 0.5F}, {"skim,certify=0.05", 7},
                                       {"snapkv", 4},  {"snapkv,heads=adaptive", 4},
                                       {"h2o", 4},     {"knorm,budget=512,recall=skim", 5},
                                       {"vestige", 4}};
    require(argc == 3 || argc == 4, "usage: bench_steps OUR_LIBRARY OTHER_LIBRARY [WORD]");
    const library calls[] = {load(argv[1]), load(argv[2])};
    const char *word = argc > 3 ? argv[3] : "";
    setvbuf(stdout, NULL, _IONBF, 0);
    printf(
        "KV heads x group x head_dim, rows, policy, spread of the logits. Then for each library:\n"
        "microseconds, bytes read, and the first step over a later one. Last, ours over theirs.\n");
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        const cache rows = cache_new(shapes[i][0], shapes[i][1], shapes[i][2], shapes[i][3]);
        for (const bench_case *own = cases; own < cases + sizeof cases / sizeof *cases; own++) {
            const bool latent = strcmp(own->policy, "vestige") == 0;
            if ((own == cases || latent == (rows.heads == 1)) &&
                begins_line(&rows, *own, "step", word))
                compare(calls, &rows, own->policy, own->spread);
        }
        free(rows.numbers), free(rows.queries);
    }
    printf(
        "\nA model, not a measurement: microseconds on one core and on %d ideal ones, and the "
        "gain.\n"
        "Tasks are timed on one core. Barriers and the limit of memory bandwidth are left out.\n",
        CORES);
    for (int heads = 8; heads >= 2; heads /= 4) {
        const cache rows = cache_new(heads, 4, 128, 32768);
        for (const bench_case *own = cases; own < cases + 4; own++) {
            if (begins_line(&rows, *own, "model", word))
                model(calls, &rows, own->policy, own->spread);
        }
        free(rows.numbers), free(rows.queries);
    }
    return EXIT_SUCCESS;
}
