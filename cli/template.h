/* A model's chat template, run by the Jinja engine that llama-server uses, which is C++. */
#ifndef KVSKIM_TEMPLATE_H
#define KVSKIM_TEMPLATE_H

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sets *text to the messages, which are the user's and the model's in turn up to a NULL, and the
 * start of a reply with thinking off if it can be; or on failure to the cause. The caller frees it.
 * With fixed_date, a template that tells the date always tells the same one. */
bool template_apply(const struct llama_model *model, const char *const *messages, bool fixed_date,
                    char **text);

#ifdef __cplusplus
}
#endif

#endif
