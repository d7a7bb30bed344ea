#!/usr/bin/env bash
# Formatters, linters and the type checker, then builds in which a warning, or a GPU kernel that
# spills registers, is an error.
source "$(dirname "$0")/common.sh"

cd "$scripts/.."

# one_way ROOT FOLDER...: each of these folders includes only itself and those before it.
one_way() {
    local root=$1 later
    for _ in "$root"/*/; do
        shift
        later=$(IFS='|' && echo "${*:2}")
        if [[ ! -d $root/${1:-?} ]] || grep -rnE "^#include \"(\.\./)*(${later:-none})/" "$root/$1"; then
            die "$root must have its folders in this script's order, each including no later one"
        fi
    done
}
one_way src common base kernels cache pack attend cuda select keep api
one_way hosts/llama util ggml settings tracker memory modes state ops device preload disk
if grep -rnE '^#include "(\.\./)*(src/)?(base|kernels|cache|pack|attend|cuda|select|keep|api)/' hosts cli; then
    die "of src, hosts and cli may include only common"
fi
# Nor is there a cycle within a folder of the plug-in. A .c file and its header count as one.
grep -rE '^#include "' hosts/llama | sed -E 's|.*/(\w+)\.[ch]:.*["/](\w+)\.h"|\1 \2|' | tsort >/dev/null

python=$("$scripts/python.sh" dev)
mapfile -t c_files < <(find bench cli examples hosts include src tests \
    -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
clang-format --dry-run --Werror "${c_files[@]}"
"$python/ruff" format --check .
"$python/ruff" check .
PYTHONPATH=python "$python/lint-imports" --no-cache --no-logo
"$("$scripts/python.sh" transformers)/mypy"

KVSKIM_STRICT=1 "$scripts/build.sh" build/strict -DKVSKIM_TESTS=ON -DKVSKIM_CUDA=OFF
printf '%s\n' "${c_files[@]}" | grep -E '\.(c|cpp|cu)$' | grep -vE '/(neon|dotprod)\.c$' |
    xargs -P "$(nproc)" -n 1 clang-tidy --quiet -p build/strict
printf '%s\n' src/kernels/{neon,dotprod}.c | xargs -P "$(nproc)" -I{} clang-tidy --quiet {} -- \
    --target=aarch64-linux-gnu -march=armv8.2-a+dotprod -std=c11 -Iinclude -Isrc

# A pinned compiler, since the registers that a kernel takes depend on the version.
nvcc=$(find "$("$scripts/python.sh" nvcc)/.." -name nvcc -type f)
for architecture in sm_80 sm_90 sm_100 sm_120; do
    printf '%s\n' src/*/*.cu | xargs -P "$(nproc)" -n 1 "$nvcc" -cubin -o /dev/null -std=c++17 \
        -arch=$architecture -Iinclude -Isrc -Werror all-warnings -Xptxas -warn-spills,-warn-lmem-usage
done
