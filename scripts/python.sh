#!/usr/bin/env bash
# python.sh NAME: makes a Python environment from requirements/NAME.txt, and prints its bin folder.
source "$(dirname "$0")/common.sh"

requirements=$scripts/requirements/$1.txt
environment=$cache/python-$1
lock "python-$1"
if ! cmp -s "$requirements" "$environment/installed.txt" || [[ ! -x $environment/bin/python ]]; then
    say "installing the Python packages for: $1"
    quietly "python-$1" python3 -m venv "$environment"
    quietly "python-$1" "$environment/bin/pip" install --no-compile -r "$requirements"
    cp "$requirements" "$environment/installed.txt"
fi
echo "$environment/bin"
