/* A model that has read one context, and can go back to it after each case. */
#ifndef KVSKIM_SESSION_H
#define KVSKIM_SESSION_H

#include "audit.h"
#include "store.h"

typedef struct session {
    engine model;
    plugin_controls *plugin;
    const eval_context *context;
    saved_state state;      /* the context, as kvskim read it */
    saved_state transposed; /* the same for flash attention off, if it was needed and could be */
    llama_pos first_position;

    const char *policy;
    kvs_policy_info policy_info;
    token_list fed; /* since the context */
    int exact;      /* of those, the first ones, which were read as a prompt */
    bool aged;      /* they have had rows packed, which only a restore undoes */
    audit audit;
    int steps;
} session;

/* Takes over the engine. Only these policies, and dense, may be set. */
void session_open(session *self, engine model, plugin_controls *plugin, char *const *policies,
                  int count);
void session_free(session *self);

/* Reads the context with exact attention, or under the policy if that changes prefill. */
saved_context session_read(session *self, const eval_context *context, const char *what);
/* Takes over what was saved. */
void session_set_context(session *self, const eval_context *context, saved_context saved);
/* Puts the context in a new cache of this kind. Only stock without flash attention can fail. */
bool session_start(session *self, engine_kind kind);
void session_set_policy(session *self, const char *policy);

/* Goes back to the context and the prompt's first `exact` tokens, read as the context was, and
 * starts counting afresh. */
void session_begin_case(session *self, const token_list *prompt, int exact);
/* Feeds tokens in one batch, each as a decode step, with logits for the last `outputs`. */
void session_step(session *self, const llama_token *tokens, int count, int outputs);
/* The logits that follow output number `output` of that batch. */
const float *session_logits(const session *self, int output, int outputs);
/* Forgets the last tokens that were stepped. */
void session_take_back(session *self, int count);

/* What the case's steps read, as numbers that can be summed over cases. NULL for stock. */
cJSON *session_work(const session *self);

#endif
