/* kvskim eval: measures policies against dense on the user's model. */
#include <errno.h>
#include <libgen.h>
#include <string.h>

#include "files.h"
#include "ladder.h"
#include "page.h"
#include "summary.h"
#include "tables.h"

enum { DEFAULT_LENGTH = 8192 };

static void settle_length(request *eval, const engine *model) {
    const int most = context_limit(model);
    int *length = &eval->suite.length;
    if (!*length)
        *length = most < LEAST_LENGTH     ? LEAST_LENGTH
                  : most < DEFAULT_LENGTH ? most
                                          : DEFAULT_LENGTH;
    if (*length > most)
        fail("the length is %d tokens, and the model's context holds %d", *length, most);
}

static cJSON *describe(const request *eval) {
    cJSON *summary = cJSON_CreateObject();
    char *path = format_text("%s", eval->model_path), *name = basename(path);
    drop_broken_characters(name);
    cJSON_AddStringToObject(summary, "model", name);
    free(path);
    cJSON_AddStringToObject(summary, "host", host_name);
    cJSON_AddNumberToObject(summary, "length", eval->suite.length);
    cJSON_AddStringToObject(summary, "order", eval->question_known ? "known" : "after");
    cJSON_AddStringToObject(summary, "cache_type", eval->cache_type);
    cJSON_AddNumberToObject(summary, "seed", eval->suite.seed);
    cJSON_AddNumberToObject(summary, "threads", eval->threads);
    return summary;
}

static void report(const request *eval, cJSON *summary) {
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
    request eval = eval_request_parse(argc, argv);
    session *running = session_open(&eval);
    const engine *model = session_model(running);
    if (eval.page_path) check_page_path(&eval);
    settle_length(&eval, model);
    evaluation job = {.options = eval.suite,
                      .model_tokens = context_limit(model),
                      .suite = suite_build(model, &eval.suite),
                      .runners = {[STOCK] = "stock", [DENSE] = "dense"},
                      .runner_count = FIRST_POLICY,
                      .control_type = host_takes_beside ? eval.cache_type : NULL,
                      .question_known = eval.question_known,
                      .timed = !eval.untimed};
    session_prepare(running, &eval);

    ladder ladders[MOST_LADDERS];
    const int ladder_count = eval.ladder ? make_ladders(&eval, ladders) : 0;
    if (ladder_count) {
        climb_ladders(ladders, ladder_count, &job, running);
    } else {
        for (int i = 0; i < eval.runner_count; i++)
            job.runners[job.runner_count++] = eval.runners[i];
        evaluation_run(&job, running);
    }
    session_close(running, &job.suite);

    cJSON *summary = describe(&eval);
    summarize(&job, summary);
    if (ladder_count) add_commands(ladders, ladder_count, eval.model_path, summary);
    report(&eval, summary);
    free_ladders(ladders, ladder_count);
    evaluation_free(&job);
    eval_request_free(&eval);
    return EXIT_SUCCESS;
}
