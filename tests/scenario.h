/* Runs a scenario of libllama's calls under a policy, and compares the logits of two runs. */
#ifndef KVSKIM_TESTS_SCENARIO_H
#define KVSKIM_TESTS_SCENARIO_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "llama.h"
#include "util/controls.h"

enum { CONTEXT = 2048, BATCH = 512, SEQUENCES = 4, PROMPT = 400, MOST_STEPS = 16 };

extern plugin_controls *plugin;
extern struct llama_model *model;

typedef struct setup {
    enum ggml_type cache_type;
    bool separate_streams;
    bool shifts; /* llama.cpp cannot shift a sliding window's ring, so the cache is a full one */
} setup;

typedef struct session {
    struct llama_context *context;
    llama_memory_t memory;
    struct llama_batch_ext *batch;
    int kept[MOST_STEPS], kept_count; /* the batch's tokens whose logits are wanted below */
    int vocabulary, steps;
    float *logits;        /* [MOST_STEPS][vocabulary], of sequence 0's decode steps */
    uint64_t others_seed; /* picks the tokens of the other sequences */
} session;

void add(session *run, int sequence, int position, uint64_t seed, bool logits);
int next_position(const session *run, int sequence);
void decode(session *run);
void add_prompt(session *run, int sequence, int count, uint64_t seed);
void prompt(session *run, int sequence, int count, uint64_t seed);
/* A decode step whose logits are not kept. Without logits it would be a prompt's token. */
void unseen_step(session *run, uint64_t seed);
void step(session *run);
session run_scenario(setup chosen, void (*scenario)(session *), uint64_t others_seed);
/* The squared difference as a share of the squared logits, at its worst step. Frees both. */
double difference(session a, session b);
session run_under(const char *policy, setup chosen, void (*scenario)(session *),
                  uint64_t others_seed);
uint8_t *save(const session *run, size_t *size);
void generate(session *run, int count, uint64_t seed);

/* Returns how many of moved_rows.c's tests fail. */
int test_moved_rows(void);

#endif
