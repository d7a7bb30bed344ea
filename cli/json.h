/* Shorthand for cJSON objects that this program built itself. */
#ifndef KVSKIM_JSON_H
#define KVSKIM_JSON_H

#include <cjson/cJSON.h>
#include <stdbool.h>
#include <stdlib.h>

static inline cJSON *member(const cJSON *object, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

/* NAN if there is none. */
static inline double number_of(const cJSON *object, const char *name) {
    return cJSON_GetNumberValue(member(object, name));
}

static inline const char *text_of(const cJSON *object, const char *name) {
    return cJSON_GetStringValue(member(object, name));
}

static inline bool flag_of(const cJSON *object, const char *name) {
    return cJSON_IsTrue(member(object, name));
}

/* Appends an empty object to the array, and returns it. */
static inline cJSON *add_object(cJSON *array) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(array, object);
    return object;
}

/* Appends the text to the array, and frees it. */
static inline void add_text(cJSON *array, char *text) {
    cJSON_AddItemToArray(array, cJSON_CreateString(text));
    free(text);
}

/* Prints the object on stdout, and frees it. */
void print_json(cJSON *object);

#endif
