#include "json.h"

#include <errno.h>
#include <string.h>

#include "cli.h"

void print_json(cJSON *object) {
    char *text = cJSON_Print(object);
    if (!text) fail("out of memory");
    if (puts(text) < 0 || fflush(stdout)) fail("cannot write the output: %s", strerror(errno));
    free(text);
    cJSON_Delete(object);
}
