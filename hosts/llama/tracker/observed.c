#include "observed.h"

#include <string.h>

#include "common/window.h"
#include "settings/settings.h"
#include "util/util.h"

struct observation {
    size_t bytes, moments_bytes;
    int mass_heads;
    int summed_from;   /* the queries from this token on are all in the sums */
    int fitted_from;   /* and from this one, in the moments */
    kvs_window window; /* then its entries, the moments, and mass[window.end][mass_heads] */
};

static uint8_t *moments_of(const observation *self) {
    return (uint8_t *)&self->window + kvs_window_bytes(&self->window);
}

static float *mass_of(const observation *self, int token) {
    return (float *)(moments_of(self) + self->moments_bytes) + (size_t)token * self->mass_heads;
}

/* An observation holds two windows, so queries before that are gone by the first eviction. */
bool observation_is_wanted(const kvs_policy_info *policy, int end) {
    return needs_every_query(policy) ||
           (policy->window_queries &&
            end + 2L * policy->window_queries > tokens_without_store(policy));
}

size_t observation_bytes(const observation *self) { return self ? self->bytes : 0; }

void observation_truncate(observation *self, int tokens) {
    if (!self) return;
    /* The lost queries' part of the sums cannot be taken out, and would pile up on a prefix that is
     * reused. */
    if (self->window.end - tokens > SETTLING_TOKENS) {
        memset(mass_of(self, 0), 0, sizeof(float) * tokens * self->mass_heads);
        self->summed_from = tokens;
    }
    /* Nor can theirs of the moments, but an earlier question hardly moves those of a document. */
    if (self->window.end - tokens > SETTLING_TOKENS && self->window.end - tokens > tokens / 8) {
        memset(moments_of(self), 0, self->moments_bytes);
        self->fitted_from = tokens;
    }
    if (self->summed_from > tokens) self->summed_from = tokens;
    if (self->fitted_from > tokens) self->fitted_from = tokens;
    kvs_window_truncate(&self->window, tokens);
}

static kvs_status add_mass(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                           const float *lse, observation *self) {
    const size_t tokens = *batch->lengths, floats = tokens * self->mass_heads;
    float *mass = allocate_zeros(floats, sizeof *mass);
    const kvs_status status =
        kvs_attention_mass(context, view, batch, lse, *batch->lengths, mass, NULL);
    for (size_t i = 0; i < floats; i++) mass_of(self, (int)(i % tokens))[i / tokens] += mass[i];
    free(mass);
    return status;
}

kvs_status observe(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                   const float *lse, observation **observed) {
    const kvs_policy_info *policy = settings_info();
    const int32_t tokens = *batch->lengths, first = tokens - *batch->query_counts;
    /* Twice the window, so that a short rollback leaves a whole one. */
    observation shape = {.mass_heads = policy->sums_attention ? view->heads : 0,
                         .window = {.capacity = 2 * policy->window_queries,
                                    .heads = batch->query_heads,
                                    .dim = view->key_width}};
    if (policy->fits_queries)
        shape.moments_bytes = kvs_moments_bytes(shape.window.heads, shape.window.dim);
    const observation *old = *observed;
    observation_truncate(*observed, first);
    const bool goes_on =
        old && old->window.heads == shape.window.heads && old->window.dim == shape.window.dim;
    if (goes_on) shape = *old;
    if (shape.window.end != first) shape.summed_from = shape.fitted_from = first;
    shape.bytes = offsetof(observation, window) + kvs_window_bytes(&shape.window) +
                  shape.moments_bytes + sizeof(float) * tokens * shape.mass_heads;
    observation *self = *observed = reallocate(*observed, shape.bytes, 1);
    *self = shape;
    if (!goes_on) memset(moments_of(self), 0, self->moments_bytes);
    memset(mass_of(self, self->window.end), 0,
           sizeof(float) * (tokens - self->window.end) * self->mass_heads);

    kvs_window_add(&self->window, batch, *batch->query_counts, lse, tokens);
    const kvs_status status = self->mass_heads ? add_mass(context, view, batch, lse, self) : KVS_OK;
    if (status || !self->moments_bytes) return status;
    if (!batch->rotation)
        refuse("expected cannot tell how this model's queries are rotated. It needs the weights on "
               "the CPU, a cache that is f16 or bf16, and no MLA");
    return kvs_moments_add(context, view, batch, moments_of(self));
}

bool observation_suffices(const observation *self, const kvs_policy_info *policy, int tokens) {
    if (!policy->window_queries && !needs_every_query(policy)) return true;
    if (!self || self->window.end != tokens) return false;
    const int held = tokens - self->window.first;
    if (!needs_every_query(policy))
        return held >= SETTLING_TOKENS || held >= policy->window_queries;
    return policy->sums_attention
               ? self->mass_heads && tokens - self->summed_from >= SETTLING_TOKENS
               : self->moments_bytes && tokens - self->fitted_from >= SETTLING_TOKENS;
}

void observation_rank(const observation *self, const kvs_policy_info *policy,
                      observed_ranking *to) {
    *to = (observed_ranking){.ranking.size = sizeof to->ranking};
    kvs_ranking *ranking = &to->ranking;
    if (policy->fits_queries) ranking->moments = moments_of(self);
    if (!policy->window_queries && !policy->sums_attention) return;
    const kvs_window *window = &self->window;
    const int32_t held = to->queries = window->end - window->first;
    const size_t tokens = window->end, query_floats = (size_t)window->heads * window->dim;
    float *queries = to->memory = reallocate(
        NULL, held * kvs_window_entry_floats(window) + tokens * self->mass_heads, sizeof(float));
    float *lse = queries + held * query_floats, *scores = lse + (size_t)held * window->heads;
    for (size_t i = 0; i < (size_t)held; i++) {
        const int token = window->first + (int)i;
        memcpy(queries + i * query_floats, kvs_window_queries(window, token),
               query_floats * sizeof *lse);
        memcpy(lse + i * window->heads, kvs_window_lse(window, token), window->heads * sizeof *lse);
    }
    to->window = (kvs_batch){.size = sizeof to->window,
                             .queries = queries,
                             .query_stride = query_floats * sizeof(float),
                             .query_head_stride = window->dim * sizeof(float),
                             .query_counts = &to->queries,
                             .sequences = 1,
                             .query_heads = window->heads,
                             .scale = window->scale,
                             .softcap = window->softcap};
    if (policy->window_queries) ranking->window = &to->window, ranking->lse = lse;
    if (policy->sums_attention) ranking->scores = scores, ranking->head_scores = tokens;
    for (size_t i = 0; ranking->scores && i < tokens * self->mass_heads; i++)
        scores[i] = mass_of(self, (int)(i % tokens))[i / tokens];
}
