#!/usr/bin/env bash
# Formatters, linters and the type checker, then builds in which a warning, or a GPU kernel that
# spills registers, is an error.
source "$(dirname "$0")/common.sh"

cd "$scripts/.."

# A folder of src includes only itself and those before it. Hosts and the program get only the first.
layers=(common base kernels cache pack attend cuda select keep api)
includes_only() {
    local folder=$1 allowed=$2 layer
    for layer in src/*/; do
        [[ " $allowed " == *" $(basename "$layer") "* ]] && continue
        if grep -rnE "^#include \"(\.\./)*(src/)?${layer#src/}" "$folder"; then
            die "$folder may include only: $allowed"
        fi
    done
}
for i in "${!layers[@]}"; do includes_only "src/${layers[i]}" "${layers[*]:0:i+1}"; done
includes_only hosts common
includes_only cli common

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
