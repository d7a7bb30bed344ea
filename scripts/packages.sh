#!/usr/bin/env bash
# packages.sh JOB...: installs the system packages that are missing for these jobs.
source "$(dirname "$0")/common.sh"

declare -A needs=(
    [build]="build-essential cmake ninja-build libxxhash-dev python3 python3-venv ca-certificates"
    [test]="libboost-context-dev libcmocka-dev pkg-config"
    [ci]="ccache"
    [lint]="clang-format clang-tidy libomp-dev"
    [emulate]="gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"
    [vllm]="libnuma1 libtcmalloc-minimal4 util-linux"
)
wanted=()
for job; do
    read -ra packages <<<"${needs[$job]}"
    wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
    say "this system has no apt; the build needs its counterparts of: ${wanted[*]}"
    exit 0
fi
lock packages
missing=()
for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo "${as_root[@]}")
fi
say "installing ${missing[*]}"
quietly apt "${as_root[@]}" apt-get update
quietly apt "${as_root[@]}" apt-get install -y --no-install-recommends "${missing[@]}"
