#include "match.h"

#include <locale.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "cli.h"

/* The character that starts here. 0 if the text ends before it does, and a space if it is broken.
 */
static wchar_t character_at(const char *text) {
    wchar_t found;
    const size_t bytes = mbrtowc(&found, text, strnlen(text, 4), &(mbstate_t){0});
    return bytes == (size_t)-2 ? 0 : bytes == (size_t)-1 ? L' ' : found;
}

static const char *step_back(const char *text, const char *at) {
    while (at > text && (*--at & 0xC0) == 0x80) continue;
    return at;
}

static wchar_t character_before(const char *text, const char *at) {
    return at == text ? L' ' : character_at(step_back(text, at));
}

/* Scripts that put no spaces round a word, such as Chinese and Thai, give no way to tell. */
static bool is_in_word(wchar_t character) {
    /* Latin to Sinhala; Georgian; Ethiopic; more Latin and Greek. */
    static const wchar_t spaced[][2] = {
        {0, 0xDFF}, {0x10A0, 0x10FF}, {0x1200, 0x139F}, {0x1E00, 0x1FFF}};
    if (character >= 0x300 && character <= 0x36F) return true; /* combining accents */
    for (size_t i = 0; i < sizeof spaced / sizeof *spaced; i++) {
        if (character >= spaced[i][0] && character <= spaced[i][1]) return iswalnum(character);
    }
    return false;
}

/* Between two digits, as in 1,250, 2.5, 1/2, 12:30 and 3-5: also dashes and unbreakable spaces. */
static bool joins_digits(wchar_t character) {
    return character && wcschr(L".,/:'-\u2013\u2212\u00A0\u2009\u202F", character);
}

static bool starts_whole(const char *reply, const char *at) {
    const wchar_t first = character_at(at), last = character_before(reply, at);
    if (is_in_word(last) && is_in_word(first)) return false;
    if (!iswdigit(first) || !joins_digits(last)) return true;
    /* A sign or a bare point is part of the number too, unless it ends a word. */
    const wchar_t before = character_before(reply, step_back(reply, at));
    return !iswdigit(before) && (iswalnum(before) || !wcschr(L".-\u2212", last));
}

static bool ends_whole(const char *reply, const char *end, bool ended) {
    const wchar_t last = character_before(reply, end), next = character_at(end);
    if (!next) return ended;
    if (is_in_word(last) && is_in_word(next)) return false;
    if (!iswdigit(last) || !joins_digits(next)) return true;
    const wchar_t after = character_at(end + mbrlen(end, MB_CUR_MAX, &(mbstate_t){0}));
    return after ? !iswdigit(after) : ended;
}

bool holds_whole(const char *reply, const char *answer, bool ended) {
    static locale_t unicode;
    if (!unicode) unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!unicode) fail("cannot load the locale C.UTF-8");
    const locale_t before = uselocale(unicode);
    const char *at = strcasestr(reply, answer);
    while (at && !(starts_whole(reply, at) && ends_whole(reply, at + strlen(answer), ended)))
        at = strcasestr(at + 1, answer);
    uselocale(before);
    return at;
}
