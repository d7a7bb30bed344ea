/* Teacher-forced predictions of prose, against dense's. */
#include <stdlib.h>

#include "logits.h"
#include "measure.h"

enum { CHUNK_TOKENS = 64 };

/* Call it for each token in turn. */
static void predict(session *self, const token_list *prose, int token, float *out) {
    const int first = token - token % CHUNK_TOKENS, left = prose->count - 1 - first;
    const int chunk = left < CHUNK_TOKENS ? left : CHUNK_TOKENS;
    if (token == 0) session_begin_case(self, prose, 0);
    if (token == first) session_step(self, prose->ids + first, chunk, chunk);
    log_softmax(session_logits(self, token - first, chunk), vocabulary_size(session_model(self)),
                out);
}

float *reference_predictions(session *self, const token_list *prose) {
    const size_t vocabulary = vocabulary_size(session_model(self));
    const int tokens = prose->count - 1;
    float *predictions = allocate(tokens * vocabulary, sizeof *predictions);
    session_use(self, "dense");
    for (int i = 0; i < tokens; i++) predict(self, prose, i, predictions + i * vocabulary);
    return predictions;
}

cJSON *measure_prose(session *self, const token_list *prose, const float *reference) {
    const int vocabulary = vocabulary_size(session_model(self));
    cJSON *result = cJSON_CreateObject(), *kl = cJSON_AddArrayToObject(result, "kl");
    cJSON *loss = cJSON_AddArrayToObject(result, "loss");
    cJSON *same_top = cJSON_AddArrayToObject(result, "same_top");
    float *predicted = allocate(vocabulary, sizeof *predicted);
    for (int i = 0; i + 1 < prose->count; i++, reference += vocabulary) {
        predict(self, prose, i, predicted);
        cJSON_AddItemToArray(kl, cJSON_CreateNumber(divergence(reference, predicted, vocabulary)));
        cJSON_AddItemToArray(loss, cJSON_CreateNumber(-predicted[prose->ids[i + 1]]));
        cJSON_AddItemToArray(same_top, cJSON_CreateNumber(likeliest(predicted, vocabulary) ==
                                                          likeliest(reference, vocabulary)));
    }
    free(predicted);
    cJSON_AddItemToObject(result, "work", session_work(self));
    return result;
}
