#!/usr/bin/env bash
# build.sh FOLDER [CMAKE_OPTION...]: builds the library, the plug-in and the program there.
# With KVSKIM_NO_LLAMA set it leaves out llama.cpp, which only the tests and installing need.
source "$(dirname "$0")/common.sh"

folder=$1
shift
source= libraries=
if [[ -z ${KVSKIM_NO_LLAMA:-} ]]; then
    source=$("$scripts/llama.sh" source)
    libraries=$("$scripts/llama.sh" build llama)
fi
# The tests must be compiled again for another llama.cpp, even if its headers are older.
if [[ -f $folder/CMakeCache.txt ]] &&
    ! grep -qxF "KVSKIM_LLAMA_LIBRARIES:PATH=$libraries" "$folder/CMakeCache.txt"; then
    find "$folder/bin" -type l -delete
    rm -rf "$folder/tests"
fi
cmake -S "$scripts/.." -B "$folder" -G Ninja --log-level=WARNING \
    -DKVSKIM_LLAMA_SOURCE="$source" -DKVSKIM_LLAMA_LIBRARIES="$libraries" "$@" >&2
cmake --build "$folder" >&2
ln -sfn "$("$scripts/python.sh" commands)/.." "$folder/lib/kvskim/commands/venv"
