/* Times attention on a model's recorded rows, under settings that take turns. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/machine.h"
#include "cli.h"
#include "common/system.h"
#include "ggml.h"
#include "recorded.h"

static const char help[] =
    "usage: bench_prefill ROWS [options] [SETTING...]\n"
    "\n"
    "A setting is a policy, after q8_0: or q4_0: for a cache of that type. Each is compared with\n"
    "the first. The default is dense auto,skip=0 auto pack q8_0:dense q8_0:auto.\n"
    "auto runs over the host's rows here, so pack is what it does in llama.cpp.\n"
    "\n"
    "  -q N   the chunk's queries (default: 512); 1 is a decode step\n"
    "  -d N   only this depth\n"
    "  -l N   only every Nth layer\n"
    "  -r N   repetitions (default: 3)\n"
    "\n"
    "KVSKIM_KERNELS=NAME chooses the tier.\n";

enum { MOST_REPEATS = 99, HUGE_PAGE = 2 << 20 };

typedef struct layer {
    recorded_call call;
    ggml_fp16_t *rows;
    float *queries, *reference; /* the first setting's output */
} layer;

/* One setting's copy of a layer. */
typedef struct cache {
    kvs_view view;
    kvs_index *index;
    kvs_store *store; /* under pack, with all but the chunk's rows */
} cache;

typedef struct setting {
    const char *name;
    kvs_policy *policy;
    cache *caches;
    double seconds[MOST_REPEATS], ratios[MOST_REPEATS];
    double error; /* the mean over layers of |output - reference| / |reference| */
    kvs_counters counters;
} setting;

typedef struct bench {
    kvs_context *context;
    int queries, repeats, layer_count;
    layer *layers;
} bench;

static void check(const bench *run, kvs_status status) {
    if (status) fail("%s", kvs_context_error(run->context));
}

static size_t side_numbers(const recorded_call *call) {
    return (size_t)call->tokens * call->heads * call->width;
}

static size_t query_numbers(const recorded_call *call, int queries) {
    return (size_t)queries * call->query_heads * call->width;
}

static bool read_layer(FILE *file, layer *self) {
    if (fread(&self->call, sizeof self->call, 1, file) != 1) return false;
    if (self->call.mark != RECORDED_MARK) fail("that is no file of this build's record_rows");
    const size_t rows = 2 * side_numbers(&self->call),
                 queries = query_numbers(&self->call, RECORDED_QUERIES);
    self->rows = allocate(rows, sizeof *self->rows);
    self->queries = allocate(2 * queries, sizeof *self->queries);
    self->reference = self->queries + queries;
    if (fread(self->rows, sizeof *self->rows, rows, file) != rows ||
        fread(self->queries, sizeof *self->queries, queries, file) != queries)
        fail("the rows' file is cut short");
    return true;
}

static void free_layer(layer *self) {
    free(self->rows);
    free(self->queries);
}

/* Laid out, and in huge pages, as llama.cpp's is under the plug-in. */
static kvs_view view_of(const layer *source, enum ggml_type type) {
    const recorded_call *call = &source->call;
    const size_t row = ggml_row_size(type, call->width), rows = (size_t)call->tokens * call->heads;
    uint8_t *memory;
    if (posix_memalign((void **)&memory, HUGE_PAGE, 2 * rows * row)) fail("out of memory");
    kvs_expect(memory, 2 * rows * row, KVS_ACCESS_HUGE_PAGES);
    if (type == GGML_TYPE_F16) memcpy(memory, source->rows, 2 * rows * row);
    for (size_t i = 0; type != GGML_TYPE_F16 && i < 2 * rows; i++) {
        float numbers[KVS_MAX_WIDTH];
        ggml_fp16_to_fp32_row(source->rows + i * call->width, numbers, call->width);
        ggml_quantize_chunk(type, numbers, memory + i * row, 0, 1, call->width, NULL);
    }
    const kvs_type own = type == GGML_TYPE_F16    ? KVS_F16
                         : type == GGML_TYPE_Q8_0 ? KVS_Q8_0
                                                  : KVS_Q4_0;
    return (kvs_view){.size = sizeof(kvs_view),
                      .keys = memory,
                      .values = memory + rows * row,
                      .key_token_stride = row * call->heads,
                      .key_head_stride = row,
                      .value_token_stride = row * call->heads,
                      .value_head_stride = row,
                      .key_type = own,
                      .value_type = own,
                      .key_width = call->width,
                      .value_width = call->width,
                      .blocks = 1,
                      .block_tokens = call->tokens,
                      .heads = call->heads};
}

static kvs_batch batch_of(const layer *source, const int32_t *queries) {
    const recorded_call *call = &source->call;
    return (kvs_batch){.size = sizeof(kvs_batch),
                       .queries =
                           source->queries + query_numbers(call, RECORDED_QUERIES - *queries),
                       .query_stride = query_numbers(call, 1) * sizeof(float),
                       .query_head_stride = call->width * sizeof(float),
                       .lengths = &call->tokens,
                       .query_counts = queries,
                       .sequences = 1,
                       .query_heads = call->query_heads,
                       .scale = call->scale,
                       .softcap = call->softcap};
}

static void open_setting(const bench *run, setting *self) {
    const char *colon = strchr(self->name, ':'), *policy = colon ? colon + 1 : self->name;
    const enum ggml_type type = strncmp(self->name, "q8_0:", 5) == 0   ? GGML_TYPE_Q8_0
                                : strncmp(self->name, "q4_0:", 5) == 0 ? GGML_TYPE_Q4_0
                                                                       : GGML_TYPE_F16;
    if (colon && type == GGML_TYPE_F16) fail_usage("a policy may follow only q8_0: or q4_0:");
    check(run, kvs_policy_parse(run->context, policy, &self->policy));
    self->caches = allocate(run->layer_count, sizeof *self->caches);
    for (int i = 0; i < run->layer_count; i++) {
        cache *own = &self->caches[i];
        const int tokens = run->layers[i].call.tokens;
        own->view = view_of(&run->layers[i], type);
        check(run, kvs_index_create(run->context, 1, tokens, &own->index));
        if (!describe_policy(policy).packs) continue;
        check(run, kvs_store_create(run->context, self->policy, 1, &own->store));
        check(run, kvs_store_append(run->context, own->store, 0, &own->view, NULL,
                                    tokens - run->queries));
        /* A layer packs once it has attended. */
        kvs_batch step = batch_of(&run->layers[i], &(int32_t){1});
        check(run,
              kvs_store_attend(run->context, own->store, 0, &step, run->layers[i].reference, NULL));
        check(run, kvs_store_evict(run->context, own->store, 0, NULL));
    }
}

static void close_setting(const bench *run, setting *self) {
    for (int i = 0; i < run->layer_count; i++) {
        free((void *)self->caches[i].view.keys);
        kvs_index_free(self->caches[i].index);
        kvs_store_free(self->caches[i].store);
    }
    free(self->caches);
    kvs_policy_free(self->policy);
}

/* A chunk's time includes that of summarising or packing its rows. */
static double attend(const bench *run, const setting *self, int number, float *out) {
    const cache *own = &self->caches[number];
    const kvs_batch batch = batch_of(&run->layers[number], &run->queries);
    const int first = *batch.lengths - run->queries;
    kvs_store *store = NULL;
    if (own->store) {
        int64_t slots[RECORDED_QUERIES];
        for (int i = 0; i < run->queries; i++) slots[i] = first + i;
        check(run, kvs_store_copy(run->context, own->store, &store));
        check(run, kvs_store_append(run->context, store, 0, &own->view, slots, run->queries));
    }
    if (run->queries > 1)
        check(run, kvs_index_invalidate(run->context, own->index, first, run->queries));
    const double start = seconds_now();
    check(run, store ? kvs_store_attend(run->context, store, 0, &batch, out, NULL)
                     : kvs_attend(run->context, self->policy, own->index, &own->view, &batch, out,
                                  NULL));
    if (store) check(run, kvs_store_evict(run->context, store, 0, NULL));
    const double seconds = seconds_now() - start;
    kvs_store_free(store);
    return seconds;
}

static double distance(const float *own, const float *reference, size_t count) {
    double off = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        off += (own[i] - reference[i]) * (own[i] - reference[i]);
        size += reference[i] * reference[i];
    }
    return sqrt(off / size);
}

static double attend_layers(const bench *run, setting *self, bool is_reference, float *out) {
    double seconds = 0;
    self->error = 0;
    for (int i = 0; i < run->layer_count; i++) {
        const layer *source = &run->layers[i];
        seconds += attend(run, self, i, is_reference ? source->reference : out);
        if (!is_reference)
            self->error +=
                distance(out, source->reference, query_numbers(&source->call, run->queries)) /
                run->layer_count;
    }
    self->counters.size = sizeof self->counters;
    check(run, kvs_context_take_counters(run->context, &self->counters));
    return seconds;
}

/* An integer setting's share of the peak counts only the byte products that it made. */
static void report(const bench *run, setting *self, double fma, double bytes) {
    const recorded_call *call = &run->layers->call;
    const double rounded = (double)self->counters.logits_rounded,
                 skipped = (double)self->counters.logits_skipped;
    const double logits = (call->tokens - (run->queries - 1) / 2.0) * run->queries *
                          call->query_heads * run->layer_count;
    const double seconds = median(self->seconds, run->repeats);
    const double rate = 2 * call->width * (rounded ? 2 * rounded - skipped : 2 * logits) / seconds;
    printf("%6d %-22s %9.2f %7.2fx %6.2f%% %9.1f%% %7.0f %5.0f%% of %s\n", call->tokens, self->name,
           seconds * 1e3, median(self->ratios, run->repeats), 100 * self->error,
           rounded ? 100 * skipped / rounded : 0, rate * 1e-9, 100 * rate / (rounded ? bytes : fma),
           rounded ? "bytes'" : "f32's");
    fflush(stdout);
}

static void run_depth(bench *run, const char *const *names, int count) {
    setting *settings = allocate(count, sizeof *settings);
    float *out = allocate(query_numbers(&run->layers->call, run->queries), sizeof *out);
    double fma[MOST_REPEATS], bytes[MOST_REPEATS];
    for (int i = 0; i < count; i++) {
        settings[i].name = names[i];
        open_setting(run, &settings[i]);
        /* The older pages' summaries come from a chunk of two. */
        bench brief = *run;
        brief.queries = run->queries > 1 ? 2 : 1;
        for (int j = 0; !settings[i].caches->store && j < run->layer_count; j++)
            attend(&brief, &settings[i], j, out);
    }
    check(run,
          kvs_context_take_counters(run->context, &(kvs_counters){.size = sizeof(kvs_counters)}));
    for (int repeat = 0; repeat < run->repeats; repeat++) {
        fma[repeat] = fma_rate(default_threads());
        bytes[repeat] = byte_rate(default_threads());
        for (setting *each = settings; each < settings + count; each++) {
            each->seconds[repeat] = attend_layers(run, each, each == settings, out);
            each->ratios[repeat] = settings->seconds[repeat] / each->seconds[repeat];
        }
    }
    for (int i = 0; i < count; i++) {
        report(run, &settings[i], median(fma, run->repeats), median(bytes, run->repeats));
        close_setting(run, &settings[i]);
    }
    printf("%6s peaks: f32 %.0f, bytes %.0f\n", "", median(fma, run->repeats) * 1e-9,
           median(bytes, run->repeats) * 1e-9);
    while (run->layer_count) free_layer(&run->layers[--run->layer_count]);
    free(settings);
    free(out);
}

int main(int argc, char **argv) {
    static const char *const usual[] = {"dense", "auto,skip=0", "auto",
                                        "pack",  "q8_0:dense",  "q8_0:auto"};
    static const struct option options[] = {{"help", no_argument, NULL, 'h'}, {0}};
    bench run = {.queries = RECORDED_QUERIES, .repeats = 3};
    int depth = 0, stride = 1;
    for (int option; (option = next_option(argc, argv, ":hq:d:l:r:", options, help)) != -1;) {
        if (option == 'q') run.queries = parse_count("-q", optarg, 1, RECORDED_QUERIES);
        if (option == 'd') depth = parse_count("-d", optarg, 1, KVS_MAX_LENGTH);
        if (option == 'l') stride = parse_count("-l", optarg, 1, KVS_MAX_LAYERS);
        if (option == 'r') run.repeats = parse_count("-r", optarg, 1, MOST_REPEATS);
    }
    FILE *file = optind < argc ? fopen(argv[optind++], "rbe") : NULL;
    if (!file) fail_usage("bench_prefill needs a file from record_rows; see --help");
    const char *const *names = optind < argc ? (const char *const *)argv + optind : usual;
    const int count = optind < argc ? argc - optind : (int)(sizeof usual / sizeof *usual);
    const char *kernels = getenv("KVSKIM_KERNELS");
    if (kvs_context_create(NULL, &run.context)) fail("out of memory");
    check(&run, kvs_context_set_threads(run.context, default_threads()));
    if (kernels) check(&run, kvs_context_set_kernels(run.context, kernels));

    printf("%d queries, %s kernels\n depth %-22s %9s %8s %7s %10s %7s  peak\n", run.queries,
           kvs_context_kernels(run.context), "setting", "ms", "speed", "error", "PV skipped",
           "GOP/s");
    run.layers = allocate(KVS_MAX_LAYERS, sizeof *run.layers);
    for (layer next; read_layer(file, &next);) {
        if (run.layer_count && next.call.tokens != run.layers->call.tokens)
            run_depth(&run, names, count);
        if (next.call.layer % stride || (depth && next.call.tokens != depth)) {
            free_layer(&next);
        } else {
            run.layers[run.layer_count++] = next;
        }
    }
    if (run.layer_count) run_depth(&run, names, count);
    fclose(file);
    free(run.layers);
    kvs_context_free(run.context);
    return EXIT_SUCCESS;
}
