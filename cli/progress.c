#include "progress.h"

#include <stdio.h>
#include <unistd.h>

#include "cli.h"

enum { LOG_INTERVAL_SECONDS = 5 };

static bool showing;
static double logged_at = -LOG_INTERVAL_SECONDS;

void progress_show(const char *what, long done, long total, const char *unit, double seconds_left) {
    const bool terminal = isatty(STDERR_FILENO);
    if (!terminal && seconds_now() - logged_at < LOG_INTERVAL_SECONDS) return;
    logged_at = seconds_now();
    fprintf(stderr, "%s%s: %ld of %ld %s", terminal ? "\r\033[K" : "", what, done, total, unit);
    const long left = (long)(seconds_left + 0.5);
    if (seconds_left >= 0) fprintf(stderr, ", %ld:%02ld left", left / 60, left % 60);
    if (!terminal) fputc('\n', stderr);
    showing = terminal;
}

void progress_end(void) {
    if (showing) fputs("\r\033[K", stderr);
    showing = false;
}
