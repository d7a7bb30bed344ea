#!/usr/bin/env bash
# model.sh ORG/NAME: fetches a model from Hugging Face, converts it if need be, and prints the GGUF.
source "$(dirname "$0")/common.sh"

[[ $1 =~ ^[[:alnum:]][[:alnum:]._-]*/[[:alnum:]][[:alnum:]._-]*$ ]] ||
    die "MODEL is '$1'; it must look like org/name"
gguf=$cache/models/$1.gguf
lock "model-${1//\//-}"
if [[ ! -f $gguf ]]; then
    mkdir -p "$(dirname "$gguf")"
    hub=$("$scripts/python.sh" hub)
    say "fetching $1"
    fetched=$("$hub/python" "$scripts/fetch_model.py" "$1")
    if [[ -f $fetched ]]; then
        ln -sfn "$fetched" "$gguf"
    else
        llama=$("$scripts/llama.sh" source)
        convert=$("$scripts/python.sh" convert)
        say "converting $1 to a Q8_0 GGUF"
        quietly "convert-${1//\//-}" "$convert/python" "$llama/convert_hf_to_gguf.py" "$fetched" \
            --outtype q8_0 --outfile "$gguf.part"
        mv "$gguf.part" "$gguf"
    fi
fi
echo "$gguf"
