/* Finding an answer in a reply as whole words and whole numbers. */
#ifndef KVSKIM_MATCH_H
#define KVSKIM_MATCH_H

#include <stdbool.h>

/* In any ASCII letter case. 250 is not in 1250, 1,250 or 250.5, nor G in Günther. Unless the reply
 * has `ended`, neither is in one that may yet go on like that. */
bool holds_whole(const char *reply, const char *answer, bool ended);

#endif
