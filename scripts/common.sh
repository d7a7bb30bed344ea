# Sourced by the set-up scripts. They print results on stdout and everything else on stderr.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cache=${KVSKIM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kvskim}
mkdir -p "$cache"
cache=$(cd "$cache" && pwd)

say() { echo "kvskim: $*" >&2; }
die() { say "$@"; exit 1; }

# Holds a lock until the script ends, so that parallel jobs do a step once.
lock() {
    local descriptor
    exec {descriptor}>"$cache/$1.lock"
    flock "$descriptor"
}

# quietly LOG COMMAND...: shows the command's output only if it fails.
quietly() {
    local log=$cache/$1.log
    shift
    "$@" >"$log" 2>&1 || { tail -n 30 "$log" >&2; die "$1 failed; its output is in $log"; }
}
