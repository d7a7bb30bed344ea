#ifndef KVSKIM_STATE_CALLS_H
#define KVSKIM_STATE_CALLS_H

struct remembered;

/* Frees the list from here on. */
void forget_states(struct remembered **link);

#endif
