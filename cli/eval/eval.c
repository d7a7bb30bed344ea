/* kvskim eval: measures policies against dense on the user's model. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"
#include "generators.h"
#include "ladder.h"
#include "page.h"
#include "summary.h"
#include "tables.h"

static const char help[] =
    "usage: kvskim eval -m GGUF [-p POLICY ...] [options]\n"
    "\n"
    "Measures each policy against dense: answers kept, bytes read, resident memory and time per\n"
    "token. A run that is stopped goes on from its finished cases.\n"
    "With no -p it looks for the boldest settings that pass, and ends with the commands to use.\n"
    "\n"
    "  -m, --model GGUF      the model\n"
    "  -p, --policy POLICY   such as skim,gamma=0.99; up to 12\n"
    "      --ladder          try the policies in order, only until one does not fail\n"
    "  -l, --length N        tokens in a context with its question and answer (default: 8192, or\n"
    "                        the model's context if that is shorter)\n"
    "      --contexts N      built-in contexts (default: 6, which hold about 300 cases)\n"
    "      --tasks A,B,...   run only these tasks (default: all)\n"
    "      --seed N          (default: 1)\n"
    "      --order ORDER     known: the question is part of the prompt (default)\n"
    "                        after: it comes later, and its tokens go through the policy\n"
    "      --cache-type TYPE " CACHE_TYPES " (default: f16)\n"
    "      --text FILE       prose to use in place of the built-in novel\n"
    "      --squad FILE      add questions from a file in SQuAD's format\n"
    "      --cases FILE      add JSON Lines of {\"context\", \"question\", \"answers\": [...]}\n"
    "      --dir FOLDER      where contexts and results are kept (default: ~/.cache/kvskim/eval)\n"
    "  -t, --threads N       threads (default: one for each core)\n"
    "      --no-timing       leave out time per token and resident memory\n"
    "      --html FILE       also write a page with charts\n"
    "      --json            print one JSON object, with every case; the tables go to stderr\n";

enum { DEFAULT_LENGTH = 8192, LEAST_LENGTH = 1024 };

typedef struct request {
    engine_options engine;
    suite_options suite;
    char *policies[MOST_POLICIES];
    int policy_count;
    ladder ladders[MOST_LADDERS];
    int ladder_count;
    const char *folder, *page_path;
    bool question_known, untimed, json;
} request;

static unsigned parse_task(const char *name) {
    for (int i = 0; i < TASKS; i++) {
        if (strcasecmp(name, tasks[i].name) == 0) return 1U << i;
    }
    char *choices;
    FILE *list = open_text(&choices, &(size_t){0});
    for (int i = 0; i < TASKS; i++) fprintf(list, "%s%s", i ? ", " : "", tasks[i].name);
    close_text(list);
    fail_usage("unknown task '%s'; choose from %s", name, choices);
}

static unsigned parse_tasks(char *names) {
    unsigned chosen = 0;
    for (const char *name; (name = strsep(&names, ", "));) chosen |= *name ? parse_task(name) : 0;
    return chosen ? chosen : parse_task("");
}

static bool parse_order(const char *name) {
    if (strcasecmp(name, "known") != 0 && strcasecmp(name, "after") != 0)
        fail_usage("--order is '%s'; choose from known, after", name);
    return strcasecmp(name, "known") == 0;
}

static void set_once(const char **path, const char *option) {
    if (*path) fail_usage("%s is given twice", option);
    if (!*optarg) fail_usage("%s is empty", option);
    *path = optarg;
}

static request parse_request(int argc, char **argv) {
    enum {
        CONTEXTS = 256,
        TASK_LIST,
        SEED,
        ORDER,
        CACHE_TYPE,
        TEXT,
        SQUAD,
        CASES,
        DIR,
        LADDER,
        NO_TIMING,
        HTML,
        JSON
    };
    static const struct option options[] = {{"model", required_argument, NULL, 'm'},
                                            {"policy", required_argument, NULL, 'p'},
                                            {"length", required_argument, NULL, 'l'},
                                            {"contexts", required_argument, NULL, CONTEXTS},
                                            {"tasks", required_argument, NULL, TASK_LIST},
                                            {"seed", required_argument, NULL, SEED},
                                            {"order", required_argument, NULL, ORDER},
                                            {"cache-type", required_argument, NULL, CACHE_TYPE},
                                            {"text", required_argument, NULL, TEXT},
                                            {"squad", required_argument, NULL, SQUAD},
                                            {"cases", required_argument, NULL, CASES},
                                            {"dir", required_argument, NULL, DIR},
                                            {"threads", required_argument, NULL, 't'},
                                            {"ladder", no_argument, NULL, LADDER},
                                            {"no-timing", no_argument, NULL, NO_TIMING},
                                            {"html", required_argument, NULL, HTML},
                                            {"json", no_argument, NULL, JSON},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    request eval = {.engine = {.threads = default_threads(), .cache_type = GGML_TYPE_F16},
                    .suite = {.contexts = CONTEXTS_PER_ROUND, .seed = 1},
                    .question_known = true};
    suite_options *wanted = &eval.suite;
    for (int option; (option = next_option(argc, argv, ":hm:p:l:t:", options, help)) != -1;) {
        if (option == 'p' && eval.policy_count == MOST_POLICIES)
            fail_usage("eval takes at most %d policies at a time", MOST_POLICIES);
        if (option == 'l' && wanted->length) fail_usage("eval takes one --length at a time");
        switch (option) {
        case 'm': set_once(&eval.engine.model_path, "-m"); break;
        case 'p': eval.policies[eval.policy_count++] = checked_policy(optarg); break;
        case 'l':
            wanted->length = parse_count("--length", optarg, LEAST_LENGTH, KVS_MAX_LENGTH);
            break;
        case 't': eval.engine.threads = parse_count("-t", optarg, 1, KVS_MAX_THREADS); break;
        case CONTEXTS:
            wanted->contexts = parse_count("--contexts", optarg, 0, MOST_CONTEXTS);
            break;
        case TASK_LIST: wanted->tasks |= parse_tasks(optarg); break;
        case SEED: wanted->seed = parse_count("--seed", optarg, 0, INT_MAX); break;
        case ORDER: eval.question_known = parse_order(optarg); break;
        case CACHE_TYPE: eval.engine.cache_type = parse_cache_type(optarg); break;
        case TEXT: set_once(&wanted->text_path, "--text"); break;
        case SQUAD: set_once(&wanted->squad_path, "--squad"); break;
        case CASES: set_once(&wanted->cases_path, "--cases"); break;
        case DIR: set_once(&eval.folder, "--dir"); break;
        case LADDER: eval.ladder_count = 1; break;
        case NO_TIMING: eval.untimed = true; break;
        case HTML: set_once(&eval.page_path, "--html"); break;
        default: eval.json = true;
        }
    }
    if (!eval.engine.model_path) fail_usage("eval needs -m GGUF; see kvskim eval --help");
    if (optind < argc) fail_usage("unexpected '%s'; put -p before each policy", argv[optind]);
    for (int i = 0; ggml_type_size(eval.engine.cache_type) != 2 && i < eval.policy_count; i++) {
        if (describe_policy(eval.policies[i]).packs)
            fail_usage("pack takes an f16 or bf16 cache; drop --cache-type");
    }
    if (!wanted->tasks) wanted->tasks = ALL_TASKS;
    if (!eval.policy_count) {
        eval.ladder_count = default_ladders(eval.engine.cache_type, eval.ladders);
    } else if (eval.ladder_count) {
        eval.ladders[0] = (ladder){.need = "Your policies", .count = eval.policy_count};
        for (int i = 0; i < eval.policy_count; i++)
            eval.ladders[0].rungs[i] = checked_policy(eval.policies[i]);
    }
    return eval;
}

static void request_free(request *eval) {
    for (int i = 0; i < eval->policy_count; i++) free(eval->policies[i]);
    for (const ladder *each = eval->ladders; each < eval->ladders + eval->ladder_count; each++) {
        for (int i = 0; i < each->count; i++) free(each->rungs[i]);
    }
}

static void settle_length(request *eval, const engine *model) {
    const int most = llama_model_n_ctx_train(model->model);
    int *length = &eval->suite.length;
    if (!*length)
        *length = most < LEAST_LENGTH     ? LEAST_LENGTH
                  : most < DEFAULT_LENGTH ? most
                                          : DEFAULT_LENGTH;
    if (*length > most)
        fail("the length is %d tokens, and the model's context holds %d", *length, most);
}

static void protect_input(const char *page_path, const char *input_path) {
    struct stat page, input;
    if (input_path && !stat(page_path, &page) && !stat(input_path, &input) &&
        is_same_file(&page, &input))
        fail_usage("--html would overwrite %s", input_path);
}

/* Before the work, not after it. */
static void check_page_path(const request *eval, const engine *model) {
    const char *path = eval->page_path;
    protect_input(path, eval->suite.text_path);
    protect_input(path, eval->suite.squad_path);
    protect_input(path, eval->suite.cases_path);
    char *part;
    for (int i = 0; (part = engine_model_file(model, i)); i++) {
        protect_input(path, part);
        free(part);
    }
    const bool existed = access(path, F_OK) == 0;
    FILE *file = fopen(path, "ae");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    fclose(file);
    if (!existed) unlink(path);
}

static cJSON *describe(const request *eval) {
    cJSON *summary = cJSON_CreateObject();
    char *path = format_text("%s", eval->engine.model_path), *name = basename(path);
    drop_broken_characters(name);
    cJSON_AddStringToObject(summary, "model", name);
    free(path);
    cJSON_AddNumberToObject(summary, "length", eval->suite.length);
    cJSON_AddStringToObject(summary, "order", eval->question_known ? "known" : "after");
    cJSON_AddStringToObject(summary, "cache_type", ggml_type_name(eval->engine.cache_type));
    cJSON_AddNumberToObject(summary, "seed", eval->suite.seed);
    cJSON_AddNumberToObject(summary, "threads", eval->engine.threads);
    return summary;
}

static void report(const request *eval, const evaluation *job) {
    double bytes = 0;
    for (int i = 0; i < job->suite.count; i++)
        bytes += (double)store_context_bytes(&job->store, &job->suite.contexts[i]);
    fprintf(stderr, "These contexts take %.0f MB there. The folder can be deleted at any time.\n\n",
            bytes * 1e-6);

    cJSON *summary = describe(eval);
    summarize(job, summary);
    if (eval->ladder_count)
        add_commands(eval->ladders, eval->ladder_count, eval->engine.model_path, summary);
    print_tables(eval->json ? stderr : stdout, summary);
    if (fflush(stdout)) fail("cannot write the output: %s", strerror(errno));
    if (eval->page_path) {
        char *html = page_html(summary);
        if (!replace_file(eval->page_path, html, strlen(html)))
            fail("cannot write %s: %s", eval->page_path, strerror(errno));
        free(html);
    }
    if (eval->json) {
        print_json(summary);
    } else {
        cJSON_Delete(summary);
    }
}

int eval_main(int argc, char **argv) {
    request eval = parse_request(argc, argv);
    plugin_controls *plugin = engine_attach("dense");
    plugin->quiet = true;
    engine model;
    engine_load(&model, ENGINE_KVSKIM, eval.engine);
    if (eval.page_path) check_page_path(&eval, &model);
    settle_length(&eval, &model);
    chat_open(&model, true);

    evaluation job = {.options = eval.suite,
                      .model_tokens = llama_model_n_ctx_train(model.model),
                      .suite = suite_build(&model, &eval.suite),
                      .runners = {[STOCK] = "stock", [DENSE] = "dense"},
                      .runner_count = FIRST_POLICY,
                      .question_known = eval.question_known,
                      .timed = !eval.untimed};
    session running;
    session_open(&running, model, plugin, eval.policies, eval.policy_count);
    job.store = store_open(eval.folder, &running.model, &running.audit.observes);
    fprintf(stderr, "Contexts and finished cases are kept in %s.\n", job.store.folder);
    if (eval.ladder_count) {
        climb_ladders(eval.ladders, eval.ladder_count, &job, &running);
    } else {
        for (int i = 0; i < eval.policy_count; i++)
            job.runners[job.runner_count++] = eval.policies[i];
        evaluation_run(&job, &running);
    }
    session_free(&running);

    report(&eval, &job);
    evaluation_free(&job);
    request_free(&eval);
    return EXIT_SUCCESS;
}
