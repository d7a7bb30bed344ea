/* kvskim ask: answers a question about a document. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ask_report.h"
#include "chat.h"
#include "files.h"
#include "stats_json.h"

static const char help[] =
    "usage: kvskim ask -m GGUF -f FILE [options] QUESTION\n"
    "\n"
    "Answers a question about a UTF-8 text file. The answer goes to stdout, and progress and a\n"
    "report to stderr.\n"
    "\n"
    "  -m, --model GGUF        the model\n"
    "  -f, --file FILE         the document\n"
    "  -p, --policy POLICY     such as skim,gamma=0.99 (default: KVSKIM_POLICY, or dense)\n"
    "  -n, --tokens N          the longest answer (default: 256, or what fits the context)\n"
    "  -t, --threads N         threads (default: one for each core)\n"
    "      --temperature T     sample the answer (default: 0, which is greedy)\n"
    "      --compare           also time kvskim's dense policy, and stock llama.cpp with flash\n"
    "                          attention on and off; each holds a cache of its own\n"
    "      --json              print one JSON object in place of the answer\n";

enum { DEFAULT_ANSWER_TOKENS = 256, MOST_SETTINGS = 4 };

typedef struct request {
    engine_options engine;
    const char *document_path, *question;
    char *policy;
    int answer_tokens; /* 0 until it is settled */
    float temperature;
    bool compare, json;

    token_list prompt;
} request;

static float parse_temperature(const char *text) {
    char *end;
    const float value = strtof(text, &end);
    if (end == text || *end || !isfinite(value) || value < 0)
        fail_usage("--temperature is '%s'; it must be a number from 0 up", text);
    return value;
}

static request parse_request(int argc, char **argv) {
    enum { TEMPERATURE = 256, COMPARE, JSON };
    static const struct option options[] = {{"model", required_argument, NULL, 'm'},
                                            {"file", required_argument, NULL, 'f'},
                                            {"policy", required_argument, NULL, 'p'},
                                            {"tokens", required_argument, NULL, 'n'},
                                            {"threads", required_argument, NULL, 't'},
                                            {"temperature", required_argument, NULL, TEMPERATURE},
                                            {"compare", no_argument, NULL, COMPARE},
                                            {"json", no_argument, NULL, JSON},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    request ask = {.engine = {.threads = default_threads(), .cache_type = GGML_TYPE_F16}};
    const char *policy = NULL;
    int documents = 0;
    for (int option; (option = next_option(argc, argv, ":hm:f:p:n:t:", options, help)) != -1;) {
        if (option == 'm') ask.engine.model_path = optarg;
        if (option == 'f') ask.document_path = optarg;
        if (option == 'p') policy = optarg;
        if (option == 'n') ask.answer_tokens = parse_count("-n", optarg, 1, 1 << 20);
        if (option == 't') ask.engine.threads = parse_count("-t", optarg, 1, KVS_MAX_THREADS);
        if (option == TEMPERATURE) ask.temperature = parse_temperature(optarg);
        documents += option == 'f';
        ask.compare |= option == COMPARE;
        ask.json |= option == JSON;
    }
    if (!ask.engine.model_path || !ask.document_path || optind == argc || !*argv[optind])
        fail_usage("ask needs -m GGUF, -f FILE and a question; see kvskim ask --help");
    if (documents > 1) fail_usage("ask reads one file; join them first");
    if (optind + 1 < argc) fail_usage("put the question in quotes, as one argument");
    ask.question = argv[optind];
    if (find_invalid_utf8(ask.question)) fail_usage("the question is not UTF-8 text");
    ask.policy = checked_policy(policy);
    return ask;
}

static void build_prompt(request *ask, const engine *model, const char *document) {
    char *message = format_text("%s\n\n%s", document + strspn(document, "\n"), ask->question);
    tokens_append_opening(&ask->prompt, model);
    tokens_append_text(&ask->prompt, model, message);
    tokens_append_closing(&ask->prompt, model);
    free(message);

    const int context = llama_model_n_ctx_train(model->model), room = context - ask->prompt.count;
    if (room < 1)
        fail("%s and the question take %d tokens, and the model's context holds %d",
             ask->document_path, ask->prompt.count, context);
    if (room < ask->answer_tokens)
        fail("%s and the question take %d tokens, and the model's context holds %d: -n can be at "
             "most %d",
             ask->document_path, ask->prompt.count, context, room);
    if (!ask->answer_tokens)
        ask->answer_tokens = room < DEFAULT_ANSWER_TOKENS ? room : DEFAULT_ANSWER_TOKENS;
}

static struct llama_sampler *make_sampler(float temperature) {
    if (temperature == 0) return llama_sampler_init_greedy();
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(chain, llama_sampler_init_temp(temperature));
    llama_sampler_chain_add(chain, llama_sampler_init_dist(LLAMA_DEFAULT_SEED));
    return chain;
}

/* One way to run the model. The first is the one that was asked for. */
typedef struct setting {
    engine model;
    plugin_stats stats;
    double prompt_seconds;
    struct llama_sampler *sampler;
    token_list reply;
    double *step_seconds;
    int steps;
    bool ended;
} setting;

static void use_policy(setting *self, const char *policy) {
    self->model.policy = policy;
    self->model.stats = &self->stats;
}

/* Adds dense and stock after the first setting, and returns how many there are. */
static int add_comparisons(const request *ask, setting *settings) {
    setting *next = settings + 1;
    if (strcmp(ask->policy, "dense") != 0) {
        next->model = engine_share(&settings->model, ENGINE_KVSKIM);
        use_policy(next++, "dense");
    }
    engine_load(&next[0].model, ENGINE_STOCK_FLASH, ask->engine);
    next[1].model = engine_share(&next[0].model, ENGINE_STOCK_NO_FLASH);
    return (int)(next + 2 - settings);
}

/* All but the last token. That one is fed alone, as a decode step, so that the whole answer comes
 * through the policy. */
static void read_prompt(const request *ask, setting *settings, int count) {
    /* Unless the policy scores or rounds rows as it reads, dense would do the same work again. */
    const kvs_policy_info info = describe_policy(ask->policy);
    setting *copier =
        count == MOST_SETTINGS && !info.evicts && !info.rounds_prefill ? &settings[1] : NULL;
    const engine *readers[MOST_SETTINGS];
    double seconds[MOST_SETTINGS] = {0};
    int reading = 0;
    for (setting *each = settings; each < settings + count; each++) {
        engine_start(&each->model, ask->prompt.count + ask->answer_tokens);
        if (each != copier) readers[reading++] = &each->model;
    }
    engines_read(readers, reading, ask->prompt.ids, ask->prompt.count - 1,
                 count > 1 ? "Reading, in turns with stock llama.cpp" : "Reading", seconds);
    for (int i = 0, reader = 0; i < count; i++) {
        settings[i].prompt_seconds = seconds[&settings[i] == copier ? 0 : reader++];
        plugin_stats *stats = &settings[i].stats;
        const uint64_t rounded = stats->logits_rounded, skipped = stats->logits_skipped;
        stats_restart(stats); /* the other counts are to be the answer's */
        stats->logits_rounded = rounded;
        stats->logits_skipped = skipped;
    }
    if (!copier) return;
    const saved_state prompt = engine_save(&settings->model);
    if (!engine_restore(&copier->model, prompt))
        fail("llama.cpp could not restore the processed prompt");
    free(prompt.bytes);
}

static void take_step(const request *ask, setting *self, bool stream) {
    const engine *model = &self->model;
    const token_list *so_far = self->reply.count ? &self->reply : &ask->prompt;
    const double start = seconds_now();
    engine_feed(model, &so_far->ids[so_far->count - 1], 1, 1);
    self->step_seconds[self->steps++] = seconds_now() - start;
    const llama_token token = llama_sampler_sample(self->sampler, model->context, -1);
    self->ended = llama_vocab_is_eog(model->vocab, token);
    if (self->ended) return;
    tokens_append(&self->reply, &token, 1);
    if (!stream) return;
    char *piece = tokens_text(model, &token, 1);
    fputs(piece, stdout);
    fflush(stdout);
    free(piece);
}

/* The settings take turns token by token, so a busy moment slows all alike. */
static void answer(const request *ask, setting *settings, int count) {
    for (setting *each = settings; each < settings + count; each++) {
        each->sampler = make_sampler(ask->temperature);
        each->step_seconds = allocate(ask->answer_tokens, sizeof *each->step_seconds);
    }
    for (int step = 0; step < ask->answer_tokens; step++) {
        for (int i = 0; i < count; i++) {
            if (!settings[i].ended) take_step(ask, &settings[i], i == 0 && !ask->json);
        }
    }
    if (!ask->json && (puts("") < 0 || fflush(stdout))) fail("cannot write the answer");
}

/* Frees the setting. */
static ask_run finish(setting *self) {
    const cache_bytes *held = &self->stats.latest;
    const size_t bytes = self->model.policy ? held->resident + held->index
                                            : llama_state_seq_get_size(self->model.context, 0);
    double answer_seconds = 0;
    for (int i = 0; i < self->steps; i++) answer_seconds += self->step_seconds[i];
    const ask_run run = {.policy = self->model.policy,
                         .flash_attention = self->model.kind == ENGINE_STOCK_FLASH,
                         .answer = tokens_text(&self->model, self->reply.ids, self->reply.count),
                         .answer_tokens = self->reply.count,
                         .cut_short = !self->ended,
                         .prompt_seconds = self->prompt_seconds,
                         .answer_seconds = answer_seconds,
                         .cache_bytes = (double)bytes,
                         .ms_per_token = median(self->step_seconds, self->steps) * 1e3,
                         .stats = self->model.policy ? stats_json(&self->stats, &self->stats.latest)
                                                     : NULL};
    drop_broken_characters(run.answer);
    llama_sampler_free(self->sampler);
    free(self->reply.ids);
    free(self->step_seconds);
    engine_free(&self->model);
    return run;
}

int ask_main(int argc, char **argv) {
    request ask = parse_request(argc, argv);
    char *document = read_text(ask.document_path);
    engine_attach(ask.policy);
    setting settings[MOST_SETTINGS] = {0};
    engine_load(&settings->model, ENGINE_KVSKIM, ask.engine);
    use_policy(settings, ask.policy);
    chat_open(&settings->model, false);
    build_prompt(&ask, &settings->model, document);
    free(document);

    const int count = ask.compare ? add_comparisons(&ask, settings) : 1;
    read_prompt(&ask, settings, count);
    answer(&ask, settings, count);
    ask_run runs[MOST_SETTINGS];
    for (int i = count - 1; i >= 0; i--) runs[i] = finish(&settings[i]);

    ask_print_report(runs, count, ask.prompt.count);
    if (ask.json) print_json(ask_json(runs, count, ask.prompt.count));
    for (int i = 0; i < count; i++) {
        free(runs[i].answer);
        cJSON_Delete(runs[i].stats);
    }
    free(ask.prompt.ids);
    free(ask.policy);
    return EXIT_SUCCESS;
}
