#!/usr/bin/env bash
# On an x86-64 Debian or Ubuntu, runs the library's tests under qemu-user: built for 64-bit Arm, and
# built for x86-64 on a CPU without AVX. An emulator says nothing of speed.
source "$(dirname "$0")/common.sh"

cd "$scripts/.."
"$scripts/packages.sh" build test emulate
cmocka=$cache/cmocka-arm64

# With lists of its own, so that the system gains no second architecture.
fetch_cmocka() {
    local staging=$cmocka.staging
    rm -rf "$staging"
    mkdir -p "$staging/lists/partial"
    local options=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$staging"
        -o Dir::State::Lists="$staging/lists" -o Dir::State::status=/dev/null)
    quietly apt apt-get "${options[@]}" update
    (cd "$staging" && quietly apt apt-get "${options[@]}" download libcmocka0)
    dpkg-deb -x "$staging"/*.deb "$staging/files"
    mv "$staging/files/usr/lib/aarch64-linux-gnu" "$cmocka"
    rm -rf "$staging"
}

# Each is a CPU, a test program, and the tests to run. All of them would take half an hour.
runs=(
    "cortex-a72 check_kernels *" "cortex-a72 test_skim every_tier*" "cortex-a72 test_selection *"
    "neoverse-n1 test_skim every_tier*" "neoverse-n1 test_certify the_output*"
    "neoverse-n1 check_kernels packed_*s_*" "neoverse-n1 check_kernels wide*" "neoverse-n1 check_weights *"
    "cortex-a72 test_integer *s_o*" "neoverse-n1 test_integer *s_o*"
    "cortex-a72 test_keep each_scorer*" "neoverse-n1 test_vestige the_sound*"
    "Nehalem test_selection *" "Nehalem test_skim every_tier*" "Nehalem check_kernels every_length*"
)

run() {
    local folder=build/arm64 emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu) output
    local -x TIER=neon
    [[ $1 != neoverse-n1 ]] || TIER=dotprod
    [[ $1 != Nehalem ]] || { folder=build/library; emulator=(qemu-x86_64); TIER=ref; }
    SECONDS=0
    output=$(OMP_WAIT_POLICY=passive ONLY=$3 "${emulator[@]}" -cpu "$1" "$folder/tests/$2" 2>&1) ||
        { echo "$output"; return 1; }
    echo "$*, in $SECONDS s:" "$(grep -E '^Kernels|(PASSED|SKIPPED) +\] [0-9]' <<<"$output" | tr '\n' ' ')"
    grep -q '^\[ *OK \]' <<<"$output"
}
export -f run

[[ -d $cmocka ]] || fetch_cmocka
cmake -S . -B build/arm64 -G Ninja --log-level=WARNING -DKVSKIM_TESTS=ON -DKVSKIM_CUDA=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_C_FLAGS="-Werror -idirafter /usr/include" \
    -DCMOCKA_LIBRARY="$cmocka/libcmocka.so.0"
cmake --build build/arm64
cmake --build build/library --target check_kernels test_selection test_skim
printf '%s\n' "${runs[@]}" | xargs -P "$(nproc)" -L 1 bash -c 'run "$@"' run
