#!/usr/bin/env bash
# Formatters, linters and the type checker, then a build with warnings as errors.
source "$(dirname "$0")/common.sh"

cd "$scripts/.."
python=$("$scripts/python.sh" dev)
mapfile -t c_files < <(find cli examples hosts include src tests -name '*.[ch]')
clang-format --dry-run --Werror "${c_files[@]}"
"$python/ruff" format --check .
"$python/ruff" check .
"$("$scripts/python.sh" transformers)/mypy"

"$scripts/build.sh" build/strict -DKVSKIM_TESTS=ON -DCMAKE_C_FLAGS=-Werror
printf '%s\n' "${c_files[@]}" | grep '\.c$' | xargs -P "$(nproc)" -n 1 clang-tidy --quiet -p build/strict
