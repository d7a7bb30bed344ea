#!/usr/bin/env bash
# python.sh NAME [PIP OPTION...]: makes an environment of requirements/NAME.txt; prints its bin folder.
# With a line "-r BASE.txt" it borrows BASE's packages, so that PyTorch is installed only once.
source "$(dirname "$0")/common.sh"

requirements=$scripts/requirements/$1.txt
environment=$cache/python-$1
base=$(sed -n 's/^-r \(.*\)\.txt$/\1/p' "$requirements")
packages_of() { "$1/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

[[ -z $base ]] || base=$("$scripts/python.sh" "$base")
lock "python-$1"
if ! cmp -s "$requirements" "$environment/installed.txt" || [[ ! -x $environment/bin/python ]]; then
    say "installing the Python packages for: $1"
    quietly "python-$1" python3 -m venv "$environment"
    [[ -z $base ]] || packages_of "$base" >"$(packages_of "$environment/bin")/base.pth"
    quietly "python-$1" "$environment/bin/pip" install --no-compile "${@:2}" -r "$requirements"
    cp "$requirements" "$environment/installed.txt"
fi
echo "$environment/bin"
