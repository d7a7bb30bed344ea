/* fuzz_files MODEL: damages each kind of text that the program reads, in the current folder. A
 * refusal exits without freeing, so run it with the leak check off. */
#include <stdlib.h>
#include <string.h>

#include "chat.h"
#include "files.h"
#include "journal.h"
#include "judge.h"
#include "mutate.h"
#include "scene_asserts.h"

enum { CAPACITY = 1 << 15 };

static const char *const words[] = {"\"",
                                    "\\",
                                    ",",
                                    ":",
                                    "[",
                                    "]",
                                    "{",
                                    "}",
                                    "[]",
                                    "{}",
                                    "\"\"",
                                    "null",
                                    "1e999",
                                    " ",
                                    "\n",
                                    "\r",
                                    "|",
                                    "%n",
                                    "\\u0000",
                                    "\\ud800",
                                    "\\\\",
                                    "\xC3",
                                    "\xC3\xA9",
                                    "\xEF\xBB\xBF",
                                    "\xF0\x9F\x99\x82",
                                    "<|end_of_text|>",
                                    "\"answers\":[\"|\"],",
                                    "\"context\":\" \",",
                                    "\"qas\":[],",
                                    NULL};

static engine model;
static jmp_buf *refused;

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
_Noreturn void __real_exit(int status);
_Noreturn void __wrap_exit(int status) {
    if (refused) longjmp(*refused, 1);
    __real_exit(status);
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

static void assert_tokens(const token_list *list) {
    assert_true(list->count > 0);
    for (int i = 0; i < list->count; i++)
        assert_in_range(list->ids[i], 0, llama_vocab_n_tokens(model.vocab) - 1);
}

static bool builds(const suite_options *options) {
    jmp_buf here;
    if (setjmp(here)) return false;
    refused = &here;
    suite built = suite_build(&model, options);
    for (const eval_context *each = built.contexts; each < built.contexts + built.count; each++) {
        assert_tokens(&each->tokens);
        for (int i = 0; i < each->count; i++) assert_tokens(&each->cases[i].prompt);
    }
    suite_free(&built);
    return true;
}

static void fuzz_suite(const char *seed, suite_options options, int usual) {
    static char text[CAPACITY];
    options.length = 1024;
    options.tasks = ~0U;
    const int cases = fuzz_cases(usual);
    int accepted = 0;
    uint64_t random = 0;
    for (options.seed = 0; options.seed < cases; options.seed++) {
        assert_true(replace_file("input", text, mutate(&random, seed, words, text, CAPACITY)));
        accepted += builds(&options);
        refused = NULL;
    }
    assert_in_range(accepted, cases / 20, cases - cases / 20);
}

static void own_cases(void **state) {
    (void)state;
    fuzz_suite(
        "{\"context\": \"Ada signed it.\", \"question\": \"Who?\", \"answers\": [\"Ada\"]}\n"
        "{\"context\": \"It is blue.\", \"question\": \"What?\", \"answers\": [\"a\", \"b\"]}",
        (suite_options){.cases_path = "input"}, 1000);
}

static void squad(void **state) {
    (void)state;
    fuzz_suite("{\"data\": [{\"paragraphs\": [{\"context\": \"Ada signed the lease.\", \"qas\": ["
               "{\"question\": \"Who signed?\", \"answers\": [{\"text\": \"Ada\"}]},"
               "{\"question\": \"When?\", \"answers\": []}]}]}]}",
               (suite_options){.squad_path = "input"}, 1000);
}

static void prose(void **state) {
    (void)state;
    static const char *const pieces[] = {"It rained. ", "nospace", "\xE9\x9B\xA8", "a \n"};
    for (int i = 0; i < 4; i++) {
        char seed[8200] = "";
        const size_t bytes = strlen(pieces[i]);
        for (size_t at = 0; at + bytes < sizeof seed; at += bytes)
            memcpy(seed + at, pieces[i], bytes);
        fuzz_suite(seed, (suite_options){.text_path = "input", .contexts = 1}, 20);
    }
}

static void replies(void **state) {
    (void)state;
    static const char right[] = "{\"name\": \"ring\", \"arguments\": {\"times\": 3}}";
    static char reply[CAPACITY];
    cJSON *answers = cJSON_CreateStringArray(&(const char *){right}, 1);
    uint64_t random = 0;
    for (int i = 0; i < fuzz_cases(20000); i++) {
        const judge_rule rule = (judge_rule)(i % (IS_SAME_JSON + 1));
        mutate(&random, right, words, reply, CAPACITY);
        const judgement early = judge(rule, answers, "", reply, false);
        const judgement last = judge(rule, answers, "", reply, true);
        assert_true(last != UNDECIDED && (early == UNDECIDED || early == last));
    }
    cJSON_Delete(answers);
}

static void saved_results(void **state) {
    (void)state;
    enum { RESULTS = 3 };
    static char text[CAPACITY];
    journal sound = journal_open(".", 0);
    for (int key = 0; key < RESULTS; key++)
        journal_add(&sound, key, cJSON_Parse("{\"answer\": \"1, 2\", \"read\": [12345, 678]}"));
    char *seed = read_text(sound.path);
    const int cases = fuzz_cases(2000);
    int found = 0;
    for (uint64_t random = 0, i = 0; i < (uint64_t)cases; i++) {
        assert_true(replace_file(sound.path, text, mutate(&random, seed, words, text, CAPACITY)));
        journal damaged = journal_open(".", 0);
        for (int key = 0; key < RESULTS; key++) {
            const cJSON *result = journal_find(&damaged, key);
            assert_true(!result || cJSON_Compare(result, journal_find(&sound, key), true));
            found += result != NULL;
        }
        journal_free(&damaged);
    }
    assert_in_range(found, cases, (RESULTS - 0.5) * cases);
    free(seed);
    journal_free(&sound);
}

int main(int argc, char **argv) {
    if (argc != 2) return EXIT_USAGE;
    llama_backend_init();
    engine_load(&model, ENGINE_STOCK_FLASH, (engine_options){.model_path = argv[1], .threads = 1});
    chat_open(&model, true);
    const struct CMUnitTest tests[] = {cmocka_unit_test(own_cases), cmocka_unit_test(squad),
                                       cmocka_unit_test(prose), cmocka_unit_test(replies),
                                       cmocka_unit_test(saved_results)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
