/* kvskim ask: answers questions about a document. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ask_report.h"
#include "files.h"
#include "reading.h"
#include "request.h"
#include "stats_json.h"

enum { DEFAULT_ANSWER_TOKENS = 256, CONVERSATION_TOKENS = 8192 };

/* One way to run the model. The first is the one that was asked for. */
typedef struct setting {
    engine model;
    plugin_stats stats;
    int reader; /* whose reading of the prompt it gets */

    /* Of one answer: */
    struct llama_sampler *sampler;
    token_list reply;
    double *step_seconds;
    int steps;
    bool ended;
} setting;

typedef struct asking {
    request request;
    char *document;
    setting settings[MOST_ENGINES];
    int setting_count, context_tokens;
    reading reading;
    int unreported;          /* tokens that were read for the first question, before it came */
    token_list conversation; /* the last prompt and its answer */
} asking;

/* ---- Prompts ---- */

/* Without a question, just its start. */
static token_list first_prompt(const asking *self, const char *question) {
    const engine *model = &self->settings->model;
    token_list prompt = {0};
    char *message =
        format_text("%s%s%s", self->document, question ? "\n\n" : "", question ? question : "");
    tokens_append_opening(&prompt, model);
    tokens_append_text(&prompt, model, message);
    if (question) tokens_append_closing(&prompt, model);
    free(message);
    return prompt;
}

static token_list follow_up_prompt(const asking *self, const char *question) {
    const engine *model = &self->settings->model;
    token_list prompt = {0};
    tokens_append(&prompt, self->conversation.ids, self->conversation.count);
    tokens_append_turn(&prompt, model);
    tokens_append_text(&prompt, model, question);
    tokens_append_closing(&prompt, model);
    return prompt;
}

static int wanted_answer_tokens(const request *ask) {
    return ask->answer_tokens ? ask->answer_tokens : DEFAULT_ANSWER_TOKENS;
}

static const char *name_of_document(const request *ask) {
    return ask->path_count > 1 ? "the files" : name_of_input(*ask->paths);
}

static int size_context(const asking *self, int longest_prompt) {
    const request *ask = &self->request;
    const char *name = name_of_document(ask);
    const int context = llama_model_n_ctx_train(self->settings->model.model);
    const int room = context - longest_prompt;
    if (room < 1)
        fail("%s and the question take %d tokens, and the model's context holds %d", name,
             longest_prompt, context);
    if (room < ask->answer_tokens)
        fail("%s and the question take %d tokens, and the model's context holds %d: -n can be at "
             "most %d",
             name, longest_prompt, context, room);
    const int wanted = wanted_answer_tokens(ask) + (ask->interactive ? CONVERSATION_TOKENS : 0);
    return longest_prompt + (room < wanted ? room : wanted);
}

/* What any question's prompt starts with. Sizes the context for those that are known. */
static token_list plan_prompts(asking *self) {
    token_list shared = first_prompt(self, NULL);
    int longest = shared.count;
    /* The last token may merge with what follows, and a scorer needs its window of queries. */
    const kvs_policy_info info = describe_policy(self->request.policy);
    const int held_back = 1 + info.window_queries;
    const bool rereads = needs_every_query(&info);
    shared.count = shared.count > held_back && !rereads ? shared.count - held_back : 0;
    if (rereads && (self->request.cache_folder || self->request.question_count > 1))
        fputs("kvskim: this policy scores rows by every query of a prompt, so each question reads "
              "the document again\n",
              stderr);
    for (int i = 0; i < self->request.question_count; i++) {
        const token_list prompt = first_prompt(self, self->request.questions[i]);
        shared.count = tokens_in_common(&shared, &prompt);
        if (prompt.count > longest) longest = prompt.count;
        free(prompt.ids);
    }
    self->context_tokens = size_context(self, longest);
    return shared;
}

/* ---- Settings ---- */

static void add_setting(asking *self, engine model, const char *policy, bool reads) {
    setting *added = &self->settings[self->setting_count++];
    added->model = model;
    added->model.policy = policy;
    added->model.stats = &added->stats;
    if (!reads) return;
    added->reader = self->reading.engine_count++;
    self->reading.engines[added->reader] = &added->model;
}

static void add_comparisons(asking *self) {
    const engine *first = &self->settings->model;
    /* Unless the policy scores or rounds rows as it reads, dense would do the same work again. */
    const kvs_policy_info info = describe_policy(first->policy);
    if (strcmp(first->policy, "dense") != 0)
        add_setting(self, engine_share(first, ENGINE_KVSKIM), "dense",
                    info.evicts || info.rounds_prefill);
    add_setting(self, engine_share(first, ENGINE_STOCK_FLASH), NULL, true);
    add_setting(self, engine_share(first, ENGINE_STOCK_NO_FLASH), NULL, true);
}

/* ---- One answer ---- */

static struct llama_sampler *make_sampler(float temperature) {
    if (temperature == 0) return llama_sampler_init_greedy();
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(chain, llama_sampler_init_temp(temperature));
    llama_sampler_chain_add(chain, llama_sampler_init_dist(LLAMA_DEFAULT_SEED));
    return chain;
}

static void begin_answer(const asking *self, setting *own, int most_tokens) {
    if (self->reading.engines[own->reader] != &own->model) {
        const saved_state prompt = engine_save(self->reading.engines[own->reader]);
        if (!engine_restore(&own->model, prompt))
            fail("llama.cpp could not restore the processed prompt");
        free(prompt.bytes);
    }
    const uint64_t rounded = own->stats.logits_rounded, skipped = own->stats.logits_skipped;
    stats_restart(&own->stats); /* the other counts are to be the answer's */
    own->stats.logits_rounded = rounded;
    own->stats.logits_skipped = skipped;
    own->sampler = make_sampler(self->request.temperature);
    own->step_seconds = allocate(most_tokens, sizeof *own->step_seconds);
    own->reply.count = own->steps = 0;
    own->ended = false;
}

static void take_step(setting *self, const token_list *prompt, bool stream) {
    const engine *model = &self->model;
    const token_list *so_far = self->reply.count ? &self->reply : prompt;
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

static ask_run end_answer(setting *self, double prompt_seconds) {
    const cache_bytes *held = &self->stats.latest;
    const size_t bytes = self->model.policy ? held->resident + held->index
                                            : llama_state_seq_get_size(self->model.context, 0);
    double answer_seconds = 0;
    for (int i = 0; i < self->steps; i++) answer_seconds += self->step_seconds[i];
    char *stats = stats_json(&self->stats, held);
    const ask_run run = {.policy = self->model.policy,
                         .flash_attention = self->model.kind == ENGINE_STOCK_FLASH,
                         .answer = tokens_text(&self->model, self->reply.ids, self->reply.count),
                         .answer_tokens = self->reply.count,
                         .cut_short = !self->ended,
                         .prompt_seconds = prompt_seconds,
                         .answer_seconds = answer_seconds,
                         .cache_bytes = (double)bytes,
                         .ms_per_token = median(self->step_seconds, self->steps) * 1e3,
                         .stats = self->model.policy ? cJSON_Parse(stats) : NULL};
    drop_broken_characters(run.answer);
    stats_restart(&self->stats);
    llama_sampler_free(self->sampler);
    free(self->step_seconds);
    free(stats);
    return run;
}

static void report(asking *self, ask_prompt prompt) {
    ask_run runs[MOST_ENGINES] = {0};
    const int count = self->setting_count;
    for (int i = 0; i < count; i++)
        runs[i] = end_answer(&self->settings[i], self->reading.seconds[self->settings[i].reader]);
    memset(self->reading.seconds, 0, sizeof self->reading.seconds);
    ask_print_report(runs, count, prompt);
    if (self->request.json) print_json(ask_json(runs, count, prompt));
    for (int i = 0; i < count; i++) {
        free(runs[i].answer);
        cJSON_Delete(runs[i].stats);
    }
}

/* Takes over the prompt. The settings take turns token by token, so a busy moment slows all alike.
 */
static void answer(asking *self, token_list prompt) {
    const int room = self->context_tokens - prompt.count,
              wanted = wanted_answer_tokens(&self->request);
    const int most_tokens = room < wanted ? room : wanted, count = self->setting_count;
    const int reused = reading_prepare(&self->reading, &prompt) - self->unreported;
    self->unreported = 0;
    setting *settings = self->settings;
    for (int i = 0; i < count; i++) begin_answer(self, &settings[i], most_tokens);
    for (int step = 0; step < most_tokens; step++) {
        for (int i = 0; i < count; i++) {
            if (!settings[i].ended) take_step(&settings[i], &prompt, i == 0 && !self->request.json);
        }
    }
    if (!self->request.json && (puts("") < 0 || fflush(stdout))) fail("cannot write the answer");
    report(self, (ask_prompt){prompt.count, reused > 0 ? reused : 0});

    free(self->conversation.ids);
    self->conversation = prompt;
    tokens_append(&self->conversation, settings->reply.ids, settings->reply.count);
    token_list *held = &self->reading.held;
    tokens_append(held, self->conversation.ids + held->count, settings->steps);
}

/* ---- The command ---- */

static void answer_follow_up(asking *self, const char *question) {
    const int least_room = self->request.answer_tokens ? self->request.answer_tokens : 1;
    token_list prompt = {0};
    if (self->conversation.count) prompt = follow_up_prompt(self, question);
    if (!prompt.count ||
        self->context_tokens - prompt.count < wanted_answer_tokens(&self->request)) {
        if (prompt.count)
            fputs("kvskim: the context is full, so the earlier questions are left out\n", stderr);
        free(prompt.ids);
        prompt = first_prompt(self, question);
    }
    if (self->context_tokens - prompt.count >= least_room) {
        answer(self, prompt);
        return;
    }
    fputs("kvskim: that question is too long for the context\n", stderr);
    free(prompt.ids);
}

static void converse(asking *self, FILE *keyboard) {
    char *line = NULL;
    size_t capacity = 0;
    fputs("Ask a question, or end with Ctrl-D.\n", stderr);
    while (fputs("> ", stderr), getline(&line, &capacity, keyboard) > 0) {
        line[strcspn(line, "\r\n")] = '\0';
        if (find_invalid_utf8(line)) {
            fputs("kvskim: the question is not UTF-8 text\n", stderr);
        } else if (line[strspn(line, " \t")]) {
            answer_follow_up(self, line);
        }
    }
    fputc('\n', stderr);
    free(line);
}

/* The cache folder works by a preloaded library, so the command runs again under exec. */
static int ask_under_exec(const request *ask, int argc, char **argv) {
    char *first[] = {"exec", "-p",          ask->policy, "--cache-dir", (char *)ask->cache_folder,
                     "--",   program_path()};
    const int before = sizeof first / sizeof *first;
    char **words = allocate(before + argc + 1, sizeof *words);
    memcpy(words, first, sizeof first);
    memcpy(words + before, argv, argc * sizeof *argv);
    optind = 0;
    const int status = exec_main(before + argc, words);
    free(words[before - 1]);
    free(words);
    return status;
}

int ask_main(int argc, char **argv) {
    asking self = {.request = request_parse(argc, argv)};
    const request *ask = &self.request;
    if (ask->cache_folder && !(is_run_by_exec() && getenv(DISK_FOLDER_VARIABLE))) {
        const int status = ask_under_exec(ask, argc, argv);
        request_free(&self.request);
        return status;
    }
    engine_attach(ask->policy);
    self.document = request_document(ask);
    FILE *keyboard = ask->interactive ? request_keyboard(ask) : NULL;
    engine model;
    engine_load(&model, ENGINE_KVSKIM, ask->engine);
    refuse_endless_text(&model, self.document, name_of_document(ask));
    chat_open(&model, false);
    if (keyboard) chat_open_turns(&model);
    add_setting(&self, model, ask->policy, true);
    if (ask->compare) add_comparisons(&self);

    const token_list shared = plan_prompts(&self);
    for (int i = 0; i < self.setting_count; i++)
        engine_start(&self.settings[i].model, self.context_tokens);
    self.unreported =
        shared.count - reading_open(&self.reading, shared, keyboard || ask->question_count > 1);
    free(shared.ids);
    for (int i = 0; i < ask->question_count; i++)
        answer(&self, first_prompt(&self, ask->questions[i]));
    if (keyboard) converse(&self, keyboard);

    for (int i = self.setting_count - 1; i >= 0; i--) {
        engine_free(&self.settings[i].model);
        free(self.settings[i].reply.ids);
    }
    reading_free(&self.reading);
    free(self.conversation.ids);
    free(self.document);
    request_free(&self.request);
    return EXIT_SUCCESS;
}
