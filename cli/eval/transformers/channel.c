#include "channel.h"

cJSON *call_python(const char *method, cJSON *const *arguments) {
    cJSON *call = cJSON_CreateObject();
    cJSON_AddStringToObject(call, "call", method);
    cJSON *list = cJSON_AddArrayToObject(call, "with");
    for (; *arguments; arguments++) cJSON_AddItemToArray(list, *arguments);
    char *line = cJSON_PrintUnformatted(call);
    cJSON_Delete(call);
    if (!line) fail("out of memory");
    const bool sent = puts(line) >= 0 && fflush(stdout) == 0;
    free(line);
    line = NULL;
    cJSON *result = sent && getline(&line, &(size_t){0}, stdin) > 0 ? cJSON_Parse(line) : NULL;
    if (!result) fail("no reply to %s; only kvskim.evaluate can run this program", method);
    free(line);
    return result;
}

void read_floats(float *out, size_t count) {
    if (fread(out, sizeof *out, count, stdin) != count) fail("the logits were cut short");
}

static void append_ids(token_list *list, const cJSON *ids) {
    const cJSON *id;
    cJSON_ArrayForEach (id, ids) tokens_append(list, &id->valueint, 1);
}

engine engine_from_python(void) {
    cJSON *facts = CALL("describe", NULL);
    engine model = {.vocabulary = (int)number_of(facts, "vocabulary"),
                    .context_limit = (int)number_of(facts, "context_limit")};
    append_ids(&model.opening, member(facts, "opening"));
    append_ids(&model.closing, member(facts, "closing"));
    append_ids(&model.reply_ends, member(facts, "reply_ends"));
    cJSON_Delete(facts);
    return model;
}

void tokens_append_text(token_list *list, const engine *model, const char *text) {
    (void)model;
    cJSON *ids = CALL("encode", cJSON_CreateString(text));
    append_ids(list, ids);
    cJSON_Delete(ids);
}

void tokens_append_opening(token_list *list, const engine *model) {
    tokens_append(list, model->opening.ids, model->opening.count);
}

void tokens_append_closing(token_list *list, const engine *model) {
    tokens_append(list, model->closing.ids, model->closing.count);
}

char *tokens_text(const engine *model, const int32_t *ids, int count) {
    (void)model;
    cJSON *decoded = CALL("decode", ids_json(ids, count));
    char *text = format_text("%s", decoded->valuestring);
    cJSON_Delete(decoded);
    return text;
}

bool token_ends_reply(const engine *model, int32_t id) {
    for (int i = 0; i < model->reply_ends.count; i++) {
        if (model->reply_ends.ids[i] == id) return true;
    }
    return false;
}

int vocabulary_size(const engine *model) { return model->vocabulary; }

int context_limit(const engine *model) { return model->context_limit; }
