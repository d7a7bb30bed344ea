#include "request.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files.h"

static const char help[] =
    "usage: kvskim ask -m GGUF -f FILE [options] QUESTION\n"
    "\n"
    "Answers questions about UTF-8 text. Answers go to stdout, and progress and a report to "
    "stderr.\n"
    "\n"
    "  -m, --model GGUF        the model\n"
    "  -f, --file FILE         a document; give it again for more. - is standard input, which is\n"
    "                          also the default if that is not a terminal\n"
    "  -q, --question TEXT     a question; give it again for more, each on the same reading\n"
    "  -i, --interactive       then take follow-up questions, a line each (default at a terminal,\n"
    "                          if no question is given)\n"
    "      --cache-dir FOLDER  keep the reading there, so that the next run starts at once\n"
    "      --cache-type TYPE   " CACHE_TYPES " (default: f16)\n"
    "  -p, --policy POLICY     such as skim,gamma=0.99 (default: KVSKIM_POLICY, or dense)\n"
    "  -n, --tokens N          the longest answer (default: 256, or what fits the context)\n"
    "  -t, --threads N         threads (default: one for each core)\n"
    "      --temperature T     sample the answer (default: 0, which is greedy)\n"
    "      --compare           also time kvskim's dense policy, and stock llama.cpp with flash\n"
    "                          attention on and off; each holds a cache of its own\n"
    "      --json              print a JSON object in place of each answer\n";

static float parse_temperature(const char *text) {
    char *end;
    const float value = strtof(text, &end);
    if (end == text || *end || !isfinite(value) || value < 0)
        fail_usage("--temperature is '%s'; it must be a number from 0 up", text);
    return value;
}

static int count_standard_inputs(const request *self) {
    int count = 0;
    for (int i = 0; i < self->path_count; i++) count += strcmp(self->paths[i], STANDARD_INPUT) == 0;
    return count;
}

static void check(const request *self) {
    if (!self->engine.model_path || !self->path_count ||
        !(self->question_count || self->interactive))
        fail_usage("ask needs -m GGUF, -f FILE and a question; see kvskim ask --help");
    for (int i = 0; i < self->question_count; i++) {
        if (!*self->questions[i]) fail_usage("a question is empty");
        if (find_invalid_utf8(self->questions[i])) fail_usage("the question is not UTF-8 text");
    }
    if (count_standard_inputs(self) > 1) fail_usage("standard input can be read only once");
    if (self->cache_folder && !*self->cache_folder) fail_usage("--cache-dir needs a folder");
    if (self->compare && (self->question_count > 1 || self->interactive || self->cache_folder))
        fail_usage("--compare times one question on a new reading, with no -i or --cache-dir");
}

request request_parse(int argc, char **argv) {
    enum { TEMPERATURE = 256, COMPARE, JSON, CACHE_DIR, CACHE_TYPE };
    static const struct option options[] = {{"model", required_argument, NULL, 'm'},
                                            {"file", required_argument, NULL, 'f'},
                                            {"question", required_argument, NULL, 'q'},
                                            {"interactive", no_argument, NULL, 'i'},
                                            {"cache-dir", required_argument, NULL, CACHE_DIR},
                                            {"cache-type", required_argument, NULL, CACHE_TYPE},
                                            {"policy", required_argument, NULL, 'p'},
                                            {"tokens", required_argument, NULL, 'n'},
                                            {"threads", required_argument, NULL, 't'},
                                            {"temperature", required_argument, NULL, TEMPERATURE},
                                            {"compare", no_argument, NULL, COMPARE},
                                            {"json", no_argument, NULL, JSON},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    request ask = {.engine = {.threads = default_threads(), .cache_type = GGML_TYPE_F16},
                   .paths = allocate(argc, sizeof(char *)),
                   .questions = allocate(argc, sizeof(char *))};
    const char *policy = NULL;
    for (int option; (option = next_option(argc, argv, ":hm:f:q:ip:n:t:", options, help)) != -1;) {
        if (option == 'm') ask.engine.model_path = optarg;
        if (option == 'f') ask.paths[ask.path_count++] = optarg;
        if (option == 'q') ask.questions[ask.question_count++] = optarg;
        if (option == 'p') policy = optarg;
        if (option == 'n') ask.answer_tokens = parse_count("-n", optarg, 1, 1 << 20);
        if (option == 't') ask.engine.threads = parse_count("-t", optarg, 1, KVS_MAX_THREADS);
        if (option == TEMPERATURE) ask.temperature = parse_temperature(optarg);
        if (option == CACHE_DIR) ask.cache_folder = optarg;
        if (option == CACHE_TYPE) ask.engine.cache_type = parse_cache_type(optarg);
        ask.interactive |= option == 'i';
        ask.compare |= option == COMPARE;
        ask.json |= option == JSON;
    }
    /* Beside -q, a bare word is more likely the rest of an unquoted question, or of a glob. */
    if (optind + (ask.question_count == 0) < argc)
        fail_usage("put each question in quotes, as one argument, and give each file its own -f");
    if (optind < argc) ask.questions[ask.question_count++] = argv[optind];
    if (!ask.path_count && !isatty(STDIN_FILENO)) ask.paths[ask.path_count++] = STANDARD_INPUT;
    if (!ask.question_count && isatty(STDIN_FILENO)) ask.interactive = true;
    check(&ask);
    ask.policy = checked_policy(policy);
    return ask;
}

void request_free(request *self) {
    free(self->paths);
    free(self->questions);
    free(self->policy);
}

char *request_document(const request *self) {
    char *document;
    size_t length;
    FILE *joined = open_text(&document, &length);
    for (int i = 0; i < self->path_count; i++) {
        char *text = read_text(self->paths[i]);
        if (self->path_count > 1)
            fprintf(joined, "%sFile: %s\n\n", i ? "\n\n" : "", name_of_input(self->paths[i]));
        fputs(text + strspn(text, "\n"), joined);
        free(text);
        if (ftell(joined) > (long)MOST_TEXT_MEGABYTES << 20)
            fail("the files together are larger than the limit of %d MiB", MOST_TEXT_MEGABYTES);
    }
    close_text(joined);
    drop_broken_characters(document); /* a file's name can be any bytes */
    return document;
}

FILE *request_keyboard(const request *self) {
    FILE *keyboard = count_standard_inputs(self) ? fopen("/dev/tty", "re") : stdin;
    if (!keyboard)
        fail("-i needs a terminal when the document is standard input: %s", strerror(errno));
    return keyboard;
}
