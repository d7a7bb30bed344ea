/* The session of `kvskim eval`, in which llama.cpp runs the model. */
#ifndef KVSKIM_LLAMA_SESSION_H
#define KVSKIM_LLAMA_SESSION_H

#include "audit.h"
#include "session.h"
#include "store.h"

struct session {
    engine model;
    plugin_controls *plugin;
    enum ggml_type cache_type; /* the request's, which a runner may replace in `model` */
    store store;
    const eval_context *context;
    uint64_t reading;       /* see reading_key */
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
};

/* Reads the context with exact attention, or under the policy if that changes prefill. */
saved_context session_read(session *self, const eval_context *context, const char *what);
/* Takes over what was saved. */
void session_set_context(session *self, const eval_context *context, saved_context saved);
/* Puts the context in a new cache of this kind. Only stock without flash attention can fail. */
bool session_start(session *self, engine_kind kind);
void session_set_policy(session *self, const char *policy);

#endif
