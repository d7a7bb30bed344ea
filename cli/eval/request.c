#include "request.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "files.h"
#include "generators.h"
#include "session.h"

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
    "      --beside TYPE     also judge llama.cpp's own cache of this type, as if it were a "
    "policy.\n"
    "                        The type in use is a control: it shows what rounding noise loses\n"
    "      --sample N        also sample a reply of N tokens, and measure how much of it repeats\n"
    "      --text FILE       prose to use in place of the built-in novel\n"
    "      --squad FILE      add questions from a file in SQuAD's format\n"
    "      --cases FILE      add JSON Lines of {\"context\", \"question\", \"answers\": [...]}\n"
    "      --dir FOLDER      where contexts and results are kept (default: ~/.cache/kvskim/eval)\n"
    "  -t, --threads N       threads (default: one for each core)\n"
    "      --no-timing       leave out time per token and resident memory\n"
    "      --html FILE       also write a page with charts\n"
    "      --json            print one JSON object, with every case; the tables go to stderr\n";

enum { MOST_SAMPLE_TOKENS = 1 << 15 };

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

static char *lower_case(const char *text, const char *suffix) {
    char *copy = format_text("%s%s", text, suffix);
    for (char *at = copy; *at; at++) *at = (char)tolower((unsigned char)*at);
    return copy;
}

/* Takes over the name. Policies come first, whatever the order on the command line. */
static void add_runner(request *self, char *name) {
    if (self->runner_count == MOST_POLICIES)
        fail_usage("eval takes at most %d policies at a time", MOST_POLICIES);
    const int place = is_cache_type(name) ? self->runner_count : self->policy_count++;
    for (int i = self->runner_count++; i > place; i--) self->runners[i] = self->runners[i - 1];
    self->runners[place] = name;
}

static void add_policy(request *self, const char *given) {
    const char *rest = host_takes_scorers && has_own_scorer(given) ? policy_of(given) : given;
    char *policy = checked_policy(rest);
    add_runner(self, format_text("%.*s%s", (int)(rest - given), given, policy));
    free(policy);
}

static void add_cache(request *self, const char *type) {
    if (!*type || type[strcspn(type, ", ")])
        fail_usage("--beside is '%s'; give it once for each of " CACHE_TYPES, type);
    add_runner(self, lower_case(type, CACHE_SUFFIX));
}

request eval_request_parse(int argc, char **argv) {
    enum {
        CONTEXTS = 256,
        TASK_LIST,
        SEED,
        ORDER,
        CACHE_TYPE,
        BESIDE,
        SAMPLE,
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
                                            {"beside", required_argument, NULL, BESIDE},
                                            {"sample", required_argument, NULL, SAMPLE},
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
    request eval = {.threads = default_threads(),
                    .suite = {.contexts = CONTEXTS_PER_ROUND, .seed = 1},
                    .question_known = true};
    const char *cache_type = "f16";
    suite_options *wanted = &eval.suite;
    for (int option; (option = next_option(argc, argv, ":hm:p:l:t:", options, help)) != -1;) {
        if (option == 'l' && wanted->length) fail_usage("eval takes one --length at a time");
        switch (option) {
        case 'm': set_once(&eval.model_path, "-m"); break;
        case 'p': add_policy(&eval, optarg); break;
        case 'l':
            wanted->length = parse_count("--length", optarg, LEAST_LENGTH, KVS_MAX_LENGTH);
            break;
        case 't': eval.threads = parse_count("-t", optarg, 1, KVS_MAX_THREADS); break;
        case CONTEXTS:
            wanted->contexts = parse_count("--contexts", optarg, 0, MOST_CONTEXTS);
            break;
        case TASK_LIST: wanted->tasks |= parse_tasks(optarg); break;
        case SEED: wanted->seed = parse_count("--seed", optarg, 0, INT_MAX); break;
        case ORDER: eval.question_known = parse_order(optarg); break;
        case CACHE_TYPE: cache_type = optarg; break;
        case BESIDE: add_cache(&eval, optarg); break;
        case SAMPLE:
            wanted->sample_tokens = parse_count("--sample", optarg, 1, MOST_SAMPLE_TOKENS);
            break;
        case TEXT: set_once(&wanted->text_path, "--text"); break;
        case SQUAD: set_once(&wanted->squad_path, "--squad"); break;
        case CASES: set_once(&wanted->cases_path, "--cases"); break;
        case DIR: set_once(&eval.folder, "--dir"); break;
        case LADDER: eval.ladder = true; break;
        case NO_TIMING: eval.untimed = true; break;
        case HTML: set_once(&eval.page_path, "--html"); break;
        default: eval.json = true;
        }
    }
    if (!eval.model_path) fail_usage("eval needs -m GGUF; see kvskim eval --help");
    if (optind < argc) fail_usage("unexpected '%s'; put -p before each policy", argv[optind]);
    if (!eval.policy_count) eval.ladder = true;
    if (eval.ladder && eval.runner_count > eval.policy_count)
        fail_usage("--beside goes with -p, and not with a ladder");
    if (!wanted->tasks) wanted->tasks = ALL_TASKS;
    eval.cache_type = lower_case(cache_type, "");
    return eval;
}

void eval_request_free(request *self) {
    for (int i = 0; i < self->runner_count; i++) free(self->runners[i]);
    free(self->cache_type);
}

void protect_input(const request *self, const char *path) {
    struct stat page, input;
    if (self->page_path && path && !stat(self->page_path, &page) && !stat(path, &input) &&
        is_same_file(&page, &input))
        fail_usage("--html would overwrite %s", path);
}

void check_page_path(const request *self) {
    const char *path = self->page_path;
    protect_input(self, self->suite.text_path);
    protect_input(self, self->suite.squad_path);
    protect_input(self, self->suite.cases_path);
    const bool existed = access(path, F_OK) == 0;
    FILE *file = fopen(path, "ae");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    fclose(file);
    if (!existed) unlink(path);
}
