/* Preloaded by `kvskim exec`, which passes on the signals that it gets. One that was sent to a
 * whole process group or service reaches the program twice that way, and llama-server takes the
 * second for an order to quit hard. Only the program can tell, so its handlers go behind a filter.
 * Its children get no second signal, and no filter. */
#include <dlfcn.h>
#include <signal.h>

#include "util/clock.h"
#include "util/controls.h"

enum { TWIN_MILLISECONDS = 2000 };

static bool filters;
static struct sigaction wanted[NSIG];
/* When each last reached its handler, in milliseconds: negative if it was passed on. */
static _Atomic int64_t delivered[NSIG];

__attribute__((constructor)) static void decide(void) { filters = is_run_by_exec(); }

static bool is_twin(int number, const siginfo_t *info) {
    const int64_t now = (int64_t)(nanoseconds_now() / 1000000);
    const bool passed_on =
        info->si_code == SI_QUEUE && info->si_value.sival_int == PLUGIN_SIGNAL_MARK;
    const int64_t last = atomic_exchange(&delivered[number], passed_on ? -now : now);
    const int64_t other_way = passed_on ? last : -last;
    if (other_way <= 0 || now - other_way > TWIN_MILLISECONDS) return false;
    delivered[number] = 0;
    return true;
}

static void filter(int number, siginfo_t *info, void *context) {
    if (is_twin(number, info)) return;
    if (wanted[number].sa_flags & SA_SIGINFO) {
        wanted[number].sa_sigaction(number, info, context);
    } else {
        wanted[number].sa_handler(number);
    }
}

static bool is_passed_on(int number) {
    static const int numbers[] = {PLUGIN_SIGNALS};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (number == numbers[i]) return true;
    }
    return false;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
EXPORTED int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    static _Atomic(__typeof__(&sigaction)) original;
    if (!original) original = (__typeof__(&sigaction))dlsym(RTLD_NEXT, "sigaction");
    if (!filters || !is_passed_on(number)) return original(number, action, old);

    const struct sigaction before = wanted[number];
    struct sigaction filtered;
    if (action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
        action->sa_sigaction != filter) {
        filtered = wanted[number] = *action;
        filtered.sa_sigaction = filter;
        filtered.sa_flags |= SA_SIGINFO;
        action = &filtered;
    }
    const int result = original(number, action, old);
    if (result == 0 && old && old->sa_sigaction == filter) *old = before;
    return result;
}

/* These go past sigaction, and a new handler that calls the one before it must not get the filter.
 */
#define HIDE_FILTER(name)                                                                          \
    EXPORTED sighandler_t name(int number, sighandler_t handler) {                                 \
        static _Atomic(__typeof__(&signal)) original;                                              \
        if (!original) original = (__typeof__(&signal))dlsym(RTLD_NEXT, #name);                    \
        const sighandler_t old = original(number, handler);                                        \
        return (void *)old == (void *)filter ? wanted[number].sa_handler : old;                    \
    }
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
HIDE_FILTER(signal)
HIDE_FILTER(sigset)
HIDE_FILTER(sysv_signal)
HIDE_FILTER(__sysv_signal) /* which is `signal` in strict ISO C */
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
