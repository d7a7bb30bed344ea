#include "match.h"

#include <ctype.h>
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

static wchar_t character_before(const char *text, const char *at) {
    if (at == text) return L' ';
    while (--at > text && (*at & 0xC0) == 0x80) continue;
    return character_at(at);
}

/* Scripts that put no spaces round a word, such as Chinese and Thai, give no way to tell. */
static bool is_in_word(wchar_t character) {
    enum { ACCENTS = 0x300, GREEK = 0x370, THAI = 0xE00, MORE_LATIN = 0x1E00, SYMBOLS = 0x2000 };
    if (character >= ACCENTS && character < GREEK) return true;
    return (character < THAI || (character >= MORE_LATIN && character < SYMBOLS)) &&
           iswalnum(character);
}

static bool is_digit(char byte) { return isdigit((unsigned char)byte); }

/* Between two digits, as in 1,250, 2.5, 1/2, 12:30 and 3-5. */
static bool joins_digits(char byte) { return byte && strchr(".,/:-'", byte); }

static bool starts_whole(const char *reply, const char *at) {
    if (is_in_word(character_before(reply, at)) && is_in_word(character_at(at))) return false;
    if (!is_digit(*at) || at == reply || !joins_digits(at[-1])) return true;
    /* A sign or a bare point is part of the number too, unless it ends a word. */
    const wchar_t before = character_before(reply, at - 1);
    return !iswdigit(before) && (iswalnum(before) || !strchr("-.", at[-1]));
}

static bool ends_whole(const char *reply, const char *end, bool ended) {
    const wchar_t next = character_at(end);
    if (!next) return ended;
    if (is_in_word(character_before(reply, end)) && is_in_word(next)) return false;
    if (!is_digit(end[-1]) || !joins_digits(*end)) return true;
    return end[1] ? !is_digit(end[1]) : ended;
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
