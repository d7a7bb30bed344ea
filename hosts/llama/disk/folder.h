/* The folder's files: checked when they are read, written by a thread of their own, and evicted to
 * keep to its size. Several processes can share it. */
#ifndef KVSKIM_FOLDER_H
#define KVSKIM_FOLDER_H

#include "disk/digest.h"

typedef struct file_name {
    digest hash;
    int32_t
        tokens; /* that it ends with. Of files that were used together, the deepest goes first */
} file_name;

typedef struct folder_file {
    file_name name;
    uint8_t *bytes; /* from malloc */
    size_t count;
} folder_file;

bool folder_has(file_name name);
/* Into its bytes, which grow. False if it is missing or damaged. Any thread can call it. */
bool folder_read(folder_file *file);
void folder_remove(file_name name);

/* The most that is worth writing of one sequence. */
uint64_t folder_capacity(void);
/* How many more bytes may wait to be written now. 0 while the disk is behind, or has just failed.
 */
size_t folder_queue_room(void);
/* Marks a sequence's files as used, first block first, and writes those that have bytes. It stops
 * at one that is gone. Takes over the list and the bytes, and returns at once. */
void folder_use(folder_file *files, int count);
void folder_finish_writing(void);

#endif
