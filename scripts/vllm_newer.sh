#!/usr/bin/env bash
# vllm_newer.sh VERSION: lays that release's Python over the CPU build's ops, and prints its folder.
source "$(dirname "$0")/common.sh"

bin=$("$scripts/vllm.sh")
folder=$cache/vllm-$1
lock "vllm-$1"
if [[ ! -f $folder/installed ]]; then
    say "installing vLLM $1"
    rm -rf "$folder"
    quietly "vllm-$1" "$bin/pip" install --no-deps --no-compile --target "$folder" "vllm==$1"
    find "$folder" -name '*.so' -delete
    ln -s "$bin"/../lib/python*/site-packages/vllm/*.so "$folder/vllm/"
    touch "$folder/installed"
fi
echo "$folder"
