/* Run at build time: prints the identity of the ggml that the plug-in is built for, as a header. */
#include "identity.h"

int main(void) {
    char release[IDENTITY_BYTES];
    identify_release(release);
    return printf("#define BUILT_FOR_RELEASE \"%s\"\n#define BUILT_FOR_LAYOUT %uU\n", release,
                  identify_layout()) < 0;
}
