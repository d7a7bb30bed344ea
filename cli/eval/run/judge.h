/* Whether a reply answers its case. */
#ifndef KVSKIM_JUDGE_H
#define KVSKIM_JUDGE_H

#include "suite.h"

typedef enum judgement { UNDECIDED, RIGHT, WRONG } judgement;

/* `reply` is what has followed the lead so far. Once it has `ended`, it is right or wrong. */
judgement judge(judge_rule rule, const cJSON *answers, const char *lead, const char *reply,
                bool ended);

#endif
