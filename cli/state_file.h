/* llama.cpp's saved state in a private file, which is named by a hash of all that it depends on.
 * So a stale one is never read, and any can be deleted. */
#ifndef KVSKIM_STATE_FILE_H
#define KVSKIM_STATE_FILE_H

#include "engine.h"

/* Makes it and any parents, and marks a new one as a cache. Exits if it cannot be written in. */
void make_cache_folder(const char *folder);
/* 0 if there is none. */
size_t state_file_bytes(const char *folder, uint64_t key);
/* Has no bytes if the file is missing, damaged or another user's. */
saved_state state_file_load(const char *folder, uint64_t key);
/* False, with a warning, if it could not be written. */
bool state_file_save(const char *folder, uint64_t key, saved_state state);

#endif
