#!/usr/bin/env bash
# Installs conda-forge's llama.cpp with micromamba, for the tests, and prints its bin folder.
# That build has a Vulkan backend too, and lavapipe is a Vulkan device that runs on the CPU.
source "$(dirname "$0")/common.sh"

version=9222
environment=$cache/conda-llama-$version-lavapipe
lock conda-llama
if [[ ! -f $environment/installed ]]; then
    say "installing conda-forge's llama.cpp"
    rm -rf "$environment"
    quietly conda-llama micromamba create -y -p "$environment" -c conda-forge "llama.cpp=$version=cpu*" \
        mesa-lavapipe=26.2.3
    touch "$environment/installed"
fi
echo "$environment/bin"
