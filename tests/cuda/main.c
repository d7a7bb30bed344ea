/* Runs the GPU kernels' tests, or those whose names hold the argument, and ends at a failure.
 * With --list it prints their names. */
#include <stdio.h>
#include <string.h>

#include "device_scene.h"

enum { SKIPPED = 77 };

static bool has_device(void) {
    scene *self = half_scene((shape){.lengths = {1}});
    kvs_cuda_buffers buffers = {.size = sizeof buffers};
    const kvs_status status =
        kvs_cuda_size_buffers(self->context, NULL, &self->view, NULL, &buffers);
    REQUIRE(status == KVS_OK || status == KVS_ERR_DEVICE);
    if (status) printf("skipped: %s\n", kvs_context_error(self->context));
    scene_free(self);
    return status == KVS_OK;
}

int main(int argc, char **argv) {
    static const device_test *const groups[] = {exact_tests, sparse_tests, batch_tests,
                                                latent_tests, refusal_tests};
    if (!has_device()) return SKIPPED;
    const bool lists = argc > 1 && !strcmp(argv[1], "--list");
    int passed = 0;
    for (size_t i = 0; i < sizeof groups / sizeof(const device_test *); i++) {
        for (const device_test *test = groups[i]; test->name; test++) {
            if (!lists && argc > 1 && !strstr(test->name, argv[1])) continue;
            printf("%s\n", test->name);
            fflush(stdout);
            if (lists) continue;
            test->run();
            passed++;
        }
    }
    if (lists) return 0;
    printf("%d passed\n", passed);
    return passed == 0;
}
