/* kvskim ask: answers a question about a document. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ask_report.h"
#include "chat.h"
#include "files.h"
#include "stats.h"
#include "transpose.h"

static const char help[] =
    "usage: kvskim ask -m GGUF -f FILE [options] QUESTION\n"
    "\n"
    "Answers a question about a UTF-8 text file. The answer goes to stdout, and progress and a\n"
    "report to stderr.\n"
    "\n"
    "  -m, --model GGUF        the model\n"
    "  -f, --file FILE         the document\n"
    "  -p, --policy POLICY     such as dense or moira,gamma=0.99 (default: KVSKIM_POLICY, or "
    "auto)\n"
    "  -n, --tokens N          the longest answer (default: 256, or what fits the context)\n"
    "  -t, --threads N         threads (default: one for each core)\n"
    "      --temperature T     sample the answer (default: 0, which is greedy)\n"
    "      --compare           also run kvskim's dense policy, and stock llama.cpp with flash\n"
    "                          attention on and off\n"
    "      --json              print one JSON object in place of the answer\n";

enum { DEFAULT_ANSWER_TOKENS = 256 };

typedef struct request {
    engine_options engine;
    const char *document_path, *question;
    char *policy;
    int answer_tokens; /* 0 until it is settled */
    float temperature;
    bool compare, json;

    plugin_controls *plugin;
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

/* The cache holds all of the prompt but its last token. That one is fed alone, as a decode step, so
 * that the whole answer comes through the policy. */
static void answer(const request *ask, const engine *model, bool stream, ask_run *run) {
    struct llama_sampler *sampler = make_sampler(ask->temperature);
    double *seconds = allocate(ask->answer_tokens, sizeof *seconds);
    token_list reply = {0};
    llama_token token = ask->prompt.ids[ask->prompt.count - 1];
    int steps = 0;
    while (steps < ask->answer_tokens) {
        const double start = seconds_now();
        engine_feed(model, &token, 1, 1);
        seconds[steps++] = seconds_now() - start;
        token = llama_sampler_sample(sampler, model->context, -1);
        if (llama_vocab_is_eog(model->vocab, token)) break;
        tokens_append(&reply, &token, 1);
        if (!stream) continue;
        char *piece = tokens_text(model, &token, 1);
        fputs(piece, stdout);
        fflush(stdout);
        free(piece);
    }
    if (stream && (puts("") < 0 || fflush(stdout))) fail("cannot write the answer");
    run->answer = tokens_text(model, reply.ids, reply.count);
    drop_broken_characters(run->answer);
    run->answer_tokens = reply.count;
    run->cut_short = reply.count == ask->answer_tokens;
    run->ms_per_token = median(seconds, steps) * 1e3;
    free(reply.ids);
    free(seconds);
    llama_sampler_free(sampler);
}

static void answer_with_policy(const request *ask, const engine *model, const char *policy,
                               bool stream, ask_run *run) {
    if (!ask->plugin->set_policy(policy)) exit(EXIT_FAILURE);
    stats_restart(ask->plugin->stats);
    answer(ask, model, stream, run);
    run->policy = policy;
    run->stats = stats_json(ask->plugin->stats);
}

static void restore(const engine *model, saved_state state) {
    if (!engine_restore(model, state)) fail("llama.cpp could not restore the processed prompt");
}

static void start_stock(const request *ask, engine *model, engine_kind kind) {
    engine_free(model);
    engine_load(model, kind, ask->engine);
    engine_start(model, ask->prompt.count + ask->answer_tokens);
}

/* Fills three more runs at most, and returns how many. Prompts are exact under every policy, so
 * the processed prompt is reused wherever its layout allows. */
static int compare(const request *ask, engine *model, saved_state prompt, ask_run *runs) {
    ask_run *run = runs + 1;
    if (strcmp(ask->policy, "dense") != 0) {
        restore(model, prompt);
        answer_with_policy(ask, model, "dense", false, run++);
    }
    start_stock(ask, model, ENGINE_STOCK_FLASH);
    restore(model, prompt);
    run->flash_attention = true;
    answer(ask, model, false, run++);

    start_stock(ask, model, ENGINE_STOCK_NO_FLASH);
    if (!transpose_values(prompt) || !engine_restore(model, prompt))
        run->prompt_seconds = engine_read(model, ask->prompt.ids, ask->prompt.count - 1,
                                          "Reading again in stock llama.cpp");
    answer(ask, model, false, run);
    return (int)(run - runs);
}

int ask_main(int argc, char **argv) {
    request ask = parse_request(argc, argv);
    char *document = read_text(ask.document_path);
    ask.plugin = engine_attach(ask.policy);
    engine model;
    engine_load(&model, ENGINE_KVSKIM, ask.engine);
    build_prompt(&ask, &model, document);
    free(document);
    engine_start(&model, ask.prompt.count + ask.answer_tokens);

    ask_run runs[4] = {0};
    runs->prompt_seconds = engine_read(&model, ask.prompt.ids, ask.prompt.count - 1, "Reading");
    const saved_state prompt = ask.compare ? engine_save(&model) : (saved_state){0};
    answer_with_policy(&ask, &model, ask.policy, !ask.json, runs);
    const int count = 1 + (ask.compare ? compare(&ask, &model, prompt, runs) : 0);
    engine_free(&model);

    ask_print_report(runs, count, ask.prompt.count);
    if (ask.json) print_json(ask_json(runs, count, ask.prompt.count));
    for (int i = 0; i < count; i++) {
        free(runs[i].answer);
        cJSON_Delete(runs[i].stats);
    }
    free(prompt.bytes);
    free(ask.prompt.ids);
    free(ask.policy);
    return EXIT_SUCCESS;
}
