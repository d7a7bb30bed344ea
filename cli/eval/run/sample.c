/* A long sampled reply, in which small errors can build up into a loop. */
#include <math.h>
#include <string.h>

#include "files.h"
#include "measure.h"
#include "random.h"

/* llama-server's defaults. */
#define TEMPERATURE 0.8
#define MIN_P 0.05
enum { PHRASE_TOKENS = 8 };

/* By the Gumbel-max trick, with noise that depends only on the step and the token. So two runners'
 * replies stay the same until their logits tell them apart. */
static int32_t draw(const engine *model, const float *logits, uint64_t noise) {
    const int vocabulary = vocabulary_size(model);
    double most = -INFINITY, best = -INFINITY;
    for (int32_t i = 0; i < vocabulary; i++) {
        if (logits[i] > most && !token_ends_reply(model, i)) most = logits[i];
    }
    const double least = most + log(MIN_P);
    int32_t drawn = 0;
    for (int32_t i = 0; i < vocabulary; i++) {
        if (logits[i] < least || token_ends_reply(model, i)) continue;
        const double uniform = ((double)(hash_bytes(noise, &i, sizeof i) >> 12) + 0.5) * 0x1p-52;
        const double score = logits[i] / TEMPERATURE - log(-log(uniform));
        if (score <= best) continue;
        best = score;
        drawn = i;
    }
    return drawn;
}

double share_repeated(const token_list *reply) {
    const int phrases = reply->count - PHRASE_TOKENS + 1;
    int repeated = 0;
    for (const int32_t *phrase = reply->ids; phrase - reply->ids < phrases; phrase++) {
        const int32_t *first = reply->ids;
        while (memcmp(first, phrase, PHRASE_TOKENS * sizeof *first) != 0) first++;
        repeated += first < phrase;
    }
    return phrases > 0 ? (double)repeated / phrases : 0;
}

cJSON *measure_sample(session *self, const eval_context *context, bool question_known, int seed) {
    const engine *model = session_model(self);
    const token_list *prompt = &context->sample_prompt;
    const int exact = question_known ? prompt->count - 1 : 0;
    session_begin_case(self, prompt, exact);
    session_step(self, prompt->ids + exact, prompt->count - exact, 1);
    token_list reply = {0};
    for (uint64_t random = seed;;) {
        const int32_t token = draw(model, session_logits(self, 0, 1), random_next(&random));
        tokens_append(&reply, &token, 1);
        if (reply.count == context->sample_tokens) break;
        session_step(self, &token, 1, 1);
    }
    char *text = tokens_text(model, reply.ids, reply.count);
    drop_broken_characters(text);
    cJSON *result = cJSON_CreateObject();
    cJSON_AddStringToObject(result, "text", text);
    cJSON_AddNumberToObject(result, "tokens", reply.count);
    cJSON_AddNumberToObject(result, "repeated", share_repeated(&reply));
    cJSON_AddItemToObject(result, "work", session_work(self));
    free(text);
    free(reply.ids);
    return result;
}
