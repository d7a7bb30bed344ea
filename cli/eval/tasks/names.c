#include "names.h"

#include <stdio.h>

/* clang-format off */
const deck adjectives = {{
    "amber", "ancient", "bitter", "black", "blue", "brave", "bright", "broad", "brown", "calm",
    "clever", "cold", "crimson", "dark", "deep", "dusty", "eager", "early", "faint", "fancy",
    "fierce", "gentle", "golden", "grand", "green", "grey", "happy", "heavy", "hidden", "hollow",
    "humble", "icy", "jolly", "keen", "lazy", "little", "lively", "lonely", "loud", "lucky",
    "merry", "mighty", "misty", "narrow", "noble", "pale", "plain", "proud", "purple", "quick",
    "quiet", "rapid", "rough", "round", "rusty", "silent", "silver", "sleepy", "smooth", "stormy",
    "sunny", "tall", "tidy", "wild"}};
const deck nouns = {{
    "anchor", "archive", "bakery", "barn", "bridge", "cabin", "canal", "castle", "cellar", "chapel",
    "clinic", "college", "cottage", "dairy", "depot", "dock", "engine", "factory", "farm", "ferry",
    "forge", "fountain", "gallery", "garage", "garden", "harbor", "hospital", "hotel", "kitchen",
    "laboratory", "library", "lighthouse", "market", "mill", "mine", "museum", "nursery",
    "observatory", "office", "orchard", "palace", "pharmacy", "pier", "prison", "quarry", "railway",
    "reactor", "restaurant", "school", "shipyard", "stable", "stadium", "station", "studio",
    "tavern", "telescope", "temple", "theatre", "tower", "tunnel", "vault", "vineyard", "warehouse",
    "workshop"}};
const deck surnames = {{
    "Abbott", "Adler", "Baker", "Barnes", "Bishop", "Brooks", "Burke", "Carter", "Chen", "Cole",
    "Cruz", "Dawson", "Diaz", "Dixon", "Ellis", "Evans", "Fisher", "Fleming", "Foster", "Garcia",
    "Gibson", "Grant", "Gupta", "Hansen", "Harper", "Hayes", "Holmes", "Ibrahim", "Jensen",
    "Jordan", "Kaplan", "Keller", "Khan", "Kim", "Lambert", "Larson", "Lopez", "Marsh", "Meyer",
    "Morgan", "Murphy", "Nash", "Nguyen", "Novak", "Olsen", "Ortiz", "Palmer", "Patel", "Porter",
    "Quinn", "Reyes", "Rossi", "Santos", "Schmidt", "Silva", "Singh", "Suzuki", "Tanaka", "Turner",
    "Vargas", "Wagner", "Walsh", "Weber", "Young"}};
const deck attributes = {{
    "access", "account", "alarm", "approval", "archive", "audit", "badge", "barcode", "batch",
    "billing", "booking", "budget", "cargo", "catalog", "claim", "contract", "customs", "delivery",
    "deposit", "dispatch", "district", "entry", "export", "filing", "freight", "gate", "grant",
    "import", "inspection", "insurance", "inventory", "invoice", "lease", "ledger", "licence",
    "loan", "lock", "mailbox", "meter", "order", "parcel", "patent", "payroll", "pension", "permit",
    "postal", "project", "radio", "receipt", "registry", "repair", "route", "safety", "serial",
    "service", "shipment", "supplier", "survey", "tax", "ticket", "tracking", "transfer", "voucher",
    "warranty"}};
/* clang-format on */

deck shuffled(const deck *words, uint64_t *random) {
    deck result = *words;
    random_shuffle(random, (const void **)result.words, DECK_SIZE);
    return result;
}

word word_pair(const deck *first, const deck *second, int number, char between) {
    word pair;
    snprintf(pair.text, sizeof pair.text, "%s%c%s", first->words[number % DECK_SIZE], between,
             second->words[(number + number / DECK_SIZE) % DECK_SIZE]);
    return pair;
}

word random_number(uint64_t *random) {
    word number;
    snprintf(number.text, sizeof number.text, "%d", 100000 + random_below(random, 900000));
    return number;
}

word random_uuid(uint64_t *random) {
    word uuid = {"xxxxxxxx-xxxx-4xxx-axxx-xxxxxxxxxxxx"};
    for (char *digit = uuid.text; *digit; digit++) {
        if (*digit == 'x') *digit = "0123456789abcdef"[random_below(random, 16)];
    }
    return uuid;
}

word random_letters(uint64_t *random, char first_letter, int count) {
    word letters = {""};
    for (int i = 0; i < count; i++)
        letters.text[i] = (char)(first_letter + random_below(random, 26));
    return letters;
}

cJSON *answers_of(const word *words, int count) {
    cJSON *answers = cJSON_CreateArray();
    for (int i = 0; i < count; i++)
        cJSON_AddItemToArray(answers, cJSON_CreateString(words[i].text));
    return answers;
}
