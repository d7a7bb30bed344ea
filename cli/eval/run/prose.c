/* Teacher-forced predictions of prose, against dense's. */
#include <stdlib.h>

#include "logits.h"
#include "measure.h"

enum { CHUNK_TOKENS = 64 };

/* Call it for each token in turn. */
static void predict(session *self, int token, float *out) {
    const token_list *prose = &self->context->continuation;
    const int first = token - token % CHUNK_TOKENS, left = prose->count - 1 - first;
    const int chunk = left < CHUNK_TOKENS ? left : CHUNK_TOKENS;
    if (token == 0) session_begin_case(self, prose, 0);
    if (token == first) session_step(self, prose->ids + first, chunk, chunk);
    log_softmax(session_logits(self, token - first, chunk), llama_vocab_n_tokens(self->model.vocab),
                out);
}

float *reference_predictions(session *self) {
    const size_t vocabulary = llama_vocab_n_tokens(self->model.vocab);
    const int tokens = self->context->continuation.count - 1;
    float *predictions = allocate(tokens * vocabulary, sizeof *predictions);
    session_set_policy(self, "dense");
    for (int i = 0; i < tokens; i++) predict(self, i, predictions + i * vocabulary);
    return predictions;
}

cJSON *measure_prose(session *self, const float *reference) {
    const int vocabulary = llama_vocab_n_tokens(self->model.vocab);
    const token_list *prose = &self->context->continuation;
    cJSON *result = cJSON_CreateObject(), *kl = cJSON_AddArrayToObject(result, "kl");
    cJSON *loss = cJSON_AddArrayToObject(result, "loss");
    cJSON *same_top = cJSON_AddArrayToObject(result, "same_top");
    float *predicted = allocate(vocabulary, sizeof *predicted);
    for (int i = 0; i + 1 < prose->count; i++, reference += vocabulary) {
        predict(self, i, predicted);
        cJSON_AddItemToArray(kl, cJSON_CreateNumber(divergence(reference, predicted, vocabulary)));
        cJSON_AddItemToArray(loss, cJSON_CreateNumber(-predicted[prose->ids[i + 1]]));
        cJSON_AddItemToArray(same_top, cJSON_CreateNumber(likeliest(predicted, vocabulary) ==
                                                          likeliest(reference, vocabulary)));
    }
    free(predicted);
    cJSON_AddItemToObject(result, "work", session_work(self));
    return result;
}
