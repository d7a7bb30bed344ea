#include "questions.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"
#include "generators.h"
#include "random.h"

static const char blanks[] = " \t\r\n";

static const char squad_form[] = "the file must be one object in SQuAD's format";
static const char case_form[] = "each line must be one object with context, question and answers";

/* `text` starts at this line of the file. */
static cJSON *parse(const char *path, int line, const char *text, const char *form) {
    const char *end = text;
    cJSON *value = cJSON_ParseWithOpts(text, &end, true);
    for (const char *at = text; at < end; at++) {
        /* cJSON would end the string there without a word. */
        if (value && strncmp(at, "\\u0000", 6) == 0)
            fail("%s, line %d: text cannot hold \\u0000", path, line);
        line += *at == '\n';
        at += at[0] == '\\' && at[1] == '\\';
    }
    if (value) return value;
    char *rest = format_text("%.20s", end);
    rest[strcspn(rest, "\n")] = '\0';
    drop_broken_characters(rest);
    fail("%s, line %d: this is not valid JSON near '%s'; %s", path, line, rest, form);
}

/* Trims the string in place. */
static const char *required_text(const char *place, const char *name, const cJSON *value) {
    char *text = cJSON_GetStringValue(value);
    if (!text) fail("%s: %s %s", place, name, value ? "must be a string" : "is missing");
    text += strspn(text, blanks);
    if (!*text) fail("%s: %s is empty", place, name);
    for (char *end = text + strlen(text); strchr(blanks, end[-1]);) *--end = '\0';
    return text;
}

static const cJSON *required_list(const char *place, const cJSON *object, const char *name) {
    const cJSON *list = cJSON_GetObjectItem(object, name);
    if (!cJSON_IsArray(list)) fail("%s: \"%s\" must be a list", place, name);
    return list;
}

/* Takes over the answers. */
static void add_question(eval_context *context, const engine *model, task_id task,
                         const char *question, cJSON *answers) {
    char *request = format_text("%s\nGive only the answer, in a few words.", question);
    char *reply = format_text("Answer:| %s", answers->child->valuestring);
    context_add_case(context, model, task, request, reply, answers);
    free(request);
    free(reply);
}

/* ---- SQuAD ---- */

/* Rewrites each paragraph as {context, qas: [{question, answers: [text]}]}. Questions with no
 * answer are left out. */
static cJSON *checked_paragraph(const char *place, const cJSON *given) {
    cJSON *paragraph = cJSON_CreateObject();
    cJSON_AddStringToObject(
        paragraph, "context",
        required_text(place, "\"context\"", cJSON_GetObjectItem(given, "context")));
    cJSON *questions = cJSON_AddArrayToObject(paragraph, "qas");
    const cJSON *entry, *answer, *entries = required_list(place, given, "qas");
    cJSON_ArrayForEach (entry, entries) {
        const cJSON *given_answers = required_list(place, entry, "answers");
        if (!given_answers->child) continue;
        cJSON *question = add_object(questions);
        cJSON_AddStringToObject(
            question, "question",
            required_text(place, "\"question\"", cJSON_GetObjectItem(entry, "question")));
        cJSON *answers = cJSON_AddArrayToObject(question, "answers");
        cJSON_ArrayForEach (answer, given_answers)
            cJSON_AddItemToArray(
                answers, cJSON_CreateString(required_text(place, "an answer's \"text\"",
                                                          cJSON_GetObjectItem(answer, "text"))));
    }
    return paragraph;
}

static cJSON *read_paragraphs(const char *path) {
    char *text = read_text(path);
    cJSON *file = parse(path, 1, text, squad_form), *paragraphs = cJSON_CreateArray();
    free(text);
    const cJSON *article, *paragraph, *articles = required_list(path, file, "data");
    int article_number = 0;
    cJSON_ArrayForEach (article, articles) {
        char *place = format_text("%s, article %d", path, ++article_number);
        const cJSON *given = required_list(place, article, "paragraphs");
        int number = 0;
        cJSON_ArrayForEach (paragraph, given) {
            char *inner = format_text("%s, paragraph %d", place, ++number);
            cJSON_AddItemToArray(paragraphs, checked_paragraph(inner, paragraph));
            free(inner);
        }
        free(place);
    }
    cJSON_Delete(file);
    return paragraphs;
}

/* Takes paragraphs off the end of the list until the context is full. */
static void fill_squad_context(eval_context *context, const engine *model, int length,
                               const void **paragraphs, int *left, uint64_t *random) {
    enum { LEAST_QUESTIONS = 40, PER_TOKENS = 8192, RESERVE = 192 };
    /* A longer context takes longer to read, so it should yield more. */
    const int most = LEAST_QUESTIONS * (length > PER_TOKENS ? length / PER_TOKENS : 1);
    const void **questions = NULL;
    int count = 0;
    tokens_append_opening(&context->tokens, model);
    tokens_append_text(&context->tokens, model, "Read the passages below.");
    while (*left) {
        const cJSON *paragraph = paragraphs[--*left], *question;
        const int before = context->tokens.count;
        char *text = format_text("\n\n%s", text_of(paragraph, "context"));
        tokens_append_text(&context->tokens, model, text);
        free(text);
        if (context->tokens.count > length - RESERVE) {
            context->tokens.count = before;
            if (before > length / 2) break;
            continue;
        }
        cJSON_ArrayForEach (question, cJSON_GetObjectItem(paragraph, "qas")) {
            questions = reallocate(questions, count + 1, sizeof *questions);
            questions[count++] = question;
        }
    }
    random_shuffle(random, questions, count);
    for (int i = 0; i < count && i < most; i++)
        add_question(context, model, TASK_SQUAD, text_of(questions[i], "question"),
                     cJSON_Duplicate(cJSON_GetObjectItem(questions[i], "answers"), true));
    free(questions);
}

static void require_fit(const char *place, const eval_context *context, const engine *model) {
    const int needed = context->tokens.count + context_reserve(context);
    const int most = context_limit(model);
    if (needed > most)
        fail(
            "%s: the context, question and answer take %d tokens, and the model's context holds %d",
            place, needed, most);
}

void add_squad_contexts(suite *built, const engine *model, const suite_options *options) {
    cJSON *paragraphs = read_paragraphs(options->squad_path);
    const void **order = allocate(cJSON_GetArraySize(paragraphs), sizeof *order);
    int left = 0, cases = 0;
    const cJSON *paragraph;
    cJSON_ArrayForEach (paragraph, paragraphs) order[left++] = paragraph;
    uint64_t random = context_seed(options, -1);
    random_shuffle(&random, order, left);
    for (int done = 0; left && (!done || done < options->contexts); done += CONTEXTS_PER_ROUND) {
        eval_context *context = suite_add_context(built, "squad");
        fill_squad_context(context, model, options->length, order, &left, &random);
        require_fit(options->squad_path, context, model);
        cases += context->count;
    }
    if (!cases)
        fail("%s has no answered question on a paragraph that fits in %d tokens",
             options->squad_path, options->length);
    free(order);
    cJSON_Delete(paragraphs);
}

/* ---- JSON Lines ---- */

static cJSON *own_answers(const char *place, const cJSON *object) {
    const cJSON *given = cJSON_GetObjectItem(object, "answers"), *answer;
    if (!cJSON_IsArray(given) || !given->child)
        fail("%s: \"answers\" must be a list of one or more strings", place);
    cJSON *answers = cJSON_CreateArray();
    cJSON_ArrayForEach (answer, given)
        cJSON_AddItemToArray(answers,
                             cJSON_CreateString(required_text(place, "an answer", answer)));
    return answers;
}

/* `seen` lists the texts of the suite's last contexts, in order. */
static eval_context *own_context(suite *built, const engine *model, cJSON *seen, const char *text,
                                 const char *place) {
    int number = built->count - cJSON_GetArraySize(seen);
    const cJSON *earlier;
    cJSON_ArrayForEach (earlier, seen) {
        if (strcmp(earlier->valuestring, text) == 0) return &built->contexts[number];
        number++;
    }
    refuse_endless_text(model, text, place);
    cJSON_AddItemToArray(seen, cJSON_CreateString(text));
    eval_context *context = suite_add_context(built, "own");
    tokens_append_opening(&context->tokens, model);
    tokens_append_text(&context->tokens, model, text);
    return context;
}

void add_own_contexts(suite *built, const engine *model, const char *path) {
    char *text = read_text(path), *rest = text;
    cJSON *seen = cJSON_CreateArray();
    for (int number = 1; rest; number++) {
        const char *line = strsep(&rest, "\n");
        if (!line[strspn(line, blanks)]) continue;
        char *place = format_text("%s, line %d", path, number);
        cJSON *object = parse(path, number, line, case_form);
        if (!cJSON_IsObject(object)) fail("%s: %s", place, case_form);
        const char *given =
            required_text(place, "\"context\"", cJSON_GetObjectItem(object, "context"));
        eval_context *context = own_context(built, model, seen, given, place);
        const char *question =
            required_text(place, "\"question\"", cJSON_GetObjectItem(object, "question"));
        add_question(context, model, TASK_OWN, question, own_answers(place, object));
        require_fit(place, context, model);
        cJSON_Delete(object);
        free(place);
    }
    cJSON_Delete(seen);
    free(text);
}
