#include "environment.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "cli.h"
#include "common/system.h"

#define ATTACH_FILE "libkvskim-attach.so"
#define DISK_FILE "libkvskim-disk.so"

static char link_folder[] = "/tmp/kvskim-XXXXXX", *link_path;

static void set_variable(const char *name, const char *value) {
    if (setenv(name, value, 1)) fail("cannot set %s: %s", name, strerror(errno));
}

/* Takes over the item. */
static void add_to_variable(const char *name, char *item, bool first) {
    const char *old = getenv(name);
    char *value = old && *old ? format_text("%s:%s", first ? item : old, first ? old : item)
                              : format_text("%s", item);
    set_variable(name, value);
    free(value);
    free(item);
}

/* LD_PRELOAD cannot hold a path with these characters, so such a folder goes by a link. Any user
 * can follow it, since the program may change users. */
static const char *plain_path(const char *folder) {
    if (!strpbrk(folder, " :$")) return folder;
    if (!mkdtemp(link_folder) || chmod(link_folder, S_IRWXU | S_IXGRP | S_IXOTH) ||
        symlink(folder, link_path = format_text("%s/lib", link_folder)))
        fail("cannot link to %s from %s: %s", folder, link_folder, strerror(errno));
    return link_path;
}

/* Makes it and any parents, as private ones. */
static void make_folder(const char *folder) {
    char *path = format_text("%s/", folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, S_IRWXU) && errno != EEXIST)
            fail("cannot make the folder %s: %s", path, strerror(errno));
        *slash = '/';
    }
    if (access(path, F_OK)) fail("cannot use the folder %s: %s", folder, strerror(errno));
    free(path);
}

void environment_name_cache(const char *folder, double gigabytes) {
#ifdef KVSKIM_NO_XXHASH
    fail("this build has no --cache-dir, since it found no xxhash.h: install libxxhash-dev or "
         "xxhash-devel and build again, or install kvskim with pip");
#endif
    make_folder(folder);
    char *whole = realpath(folder, NULL), *bytes = format_text("%.0f", gigabytes * 1e9);
    if (!whole) fail("cannot use the folder %s: %s", folder, strerror(errno));
    set_variable(DISK_FOLDER_VARIABLE, whole);
    set_variable(DISK_BYTES_VARIABLE, bytes);
    free(whole);
    free(bytes);
}

void environment_attach(const char *policy) {
    free(library_path(PLUGIN_FILE));
    char *real = library_path("kvskim/" ATTACH_FILE);
    *strrchr(real, '/') = '\0';
    const char *folder = plain_path(real);
    set_variable("KVSKIM_POLICY", policy);
    /* llama-server's prompt cache would copy to memory all that the archive took out of it. */
    if (describe_policy(policy).archive && !getenv("LLAMA_ARG_CACHE_RAM"))
        set_variable("LLAMA_ARG_CACHE_RAM", "0");
    if (getenv(DISK_FOLDER_VARIABLE))
        add_to_variable("LD_PRELOAD", format_text("%s/" DISK_FILE, folder), false);
    add_to_variable("LD_PRELOAD", format_text("%s/" ATTACH_FILE, folder), false);
    /* For a program whose own defaults for ASan hide the preloaded library's. */
    add_to_variable("ASAN_OPTIONS", format_text(ASAN_ALLOWS_PRELOAD), true);
    add_to_variable("PYTHONPATH", format_text("%s/python", folder), true);
    /* The llama-server that was installed with us never hides the user's own. */
    char *server = format_text("%s/llama", folder);
    if (getenv("PATH") && access(server, F_OK) == 0) {
        add_to_variable("PATH", server, false);
    } else {
        free(server);
    }
    free(real);
}

void environment_clean_up(void) {
    if (link_path && unlink(link_path) == 0) rmdir(link_folder);
    free(link_path);
}

plugin_stats *environment_share_stats(void) {
    const int file = kvs_share_memory(sizeof(plugin_stats));
    plugin_stats *stats = file < 0 ? NULL : kvs_map_shared(getpid(), file, sizeof *stats);
    if (!stats) fail("cannot make the shared counters: %s", strerror(errno));
    char *address = format_text("%d %d", getpid(), file);
    set_variable(PLUGIN_STATS_VARIABLE, address);
    free(address);
    return stats;
}
