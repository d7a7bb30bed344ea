/* The work of kvs_attention_mass. */
#ifndef KVS_MASS_H
#define KVS_MASS_H

#include "attend/lanes.h"

typedef struct kvs_mass_sums {
    const float *lse;
    size_t positions;
    float *mass, *squares; /* [sequences][heads][positions]; squares may be NULL */
    bool peaks;            /* mass gets the highest weight, in place of the sum */
} kvs_mass_sums;

typedef struct kvs_mass_job {
    const kvs_call *call;
    kvs_mass_sums sums;
    kvs_flash_room room;
} kvs_mass_job;

/* Taking scratch can fail and needs only the call; running cannot fail. */
kvs_status kvs_mass_open(kvs_mass_job *job);
void kvs_mass_run(kvs_mass_job *job);

#endif
