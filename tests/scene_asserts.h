/* cmocka's assertions on a scene. */
#ifndef KVSKIM_TESTS_SCENE_ASSERTS_H
#define KVSKIM_TESTS_SCENE_ASSERTS_H

#include "scene.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* Asserts that the call succeeds, and returns its counters. */
kvs_counters scene_attend(scene *self, const char *policy);
void assert_error_mentions(const kvs_context *context, const char *words);
/* ONLY='*length*' runs just the tests whose names match. */
__attribute__((constructor)) static void choose_tests(void) {
    cmocka_set_test_filter(getenv("ONLY"));
}

#define assert_matches_oracle(self) assert_true(scene_matches(self, true))

#endif
