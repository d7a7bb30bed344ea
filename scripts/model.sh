#!/usr/bin/env bash
# model.sh ORG/NAME[:TYPE]: fetches it from Hugging Face, converts it if need be, and prints the GGUF.
source "$(dirname "$0")/common.sh"

name='[[:alnum:]][[:alnum:]._-]*'
[[ $1 =~ ^$name/$name(:$name)?$ ]] || die "MODEL is '$1'; it must look like org/name or org/name:Q4_K_M"
gguf=$cache/models/$1.gguf
# A ready GGUF stays in the hub's cache, where llama.cpp finds a split model's other parts by name.
ready=$cache/models/$1.ready
lock "model-${1//\//-}"
if [[ ! -f $ready && (! -f $gguf || -L $gguf) ]]; then
    mkdir -p "$(dirname "$gguf")"
    hub=$("$scripts/python.sh" hub)
    say "fetching $1"
    fetched=$("$hub/python" "$scripts/fetch_model.py" "$1")
    if [[ -f $fetched ]]; then
        ln -sfn "$fetched" "$ready"
    else
        llama=$("$scripts/llama.sh" source)
        convert=$("$scripts/python.sh" convert)
        say "converting $1 to a Q8_0 GGUF"
        quietly "convert-${1//\//-}" "$convert/python" "$llama/convert_hf_to_gguf.py" "$fetched" \
            --outtype q8_0 --outfile "$gguf.part"
        mv "$gguf.part" "$gguf"
    fi
fi
if [[ -f $ready ]]; then readlink "$ready"; else echo "$gguf"; fi
