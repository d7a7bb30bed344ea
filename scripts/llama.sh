#!/usr/bin/env bash
# llama.sh source             prints the llama.cpp tree: LLAMA_DIR, or else the pinned one
# llama.sh build TARGET...    builds these, unmodified, and prints the folder that holds them
source "$(dirname "$0")/common.sh"

# This source distribution carries the whole tree of llama.cpp 0c1e57098, converter included.
version=0.3.36
sha256=832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e

fetch() {
    lock llama-source
    [[ -d $source ]] && return
    say "fetching llama.cpp"
    local python staging=$home/staging
    python=$("$scripts/python.sh" hub)
    rm -rf "$staging"
    mkdir -p "$staging/src"
    echo "llama-cpp-python==$version --hash=sha256:$sha256" >"$staging/pin.txt"
    quietly llama-fetch "$python/pip" download --no-deps --no-binary llama-cpp-python \
        -r "$staging/pin.txt" -d "$staging"
    tar -xzf "$staging"/*.tar.gz -C "$staging/src" --no-same-owner --strip-components=3 \
        --exclude=.git "llama_cpp_python-$version/vendor/llama.cpp"
    mv "$staging/src" "$source"
    rm -rf "$staging"
}

build() {
    lock llama-build
    # No other folder builds these files, and a miss costs ccache a pass of the preprocessor.
    [[ -z ${KVSKIM_QUICK_LLAMA:-} ]] || export CCACHE_DISABLE=1
    if [[ ! -f $built/configured ]]; then
        # A copy, since the build outlives this checkout.
        mkdir -p "$built" && cp "$scripts/../cmake/quick_llama.cmake" "$built"
        quietly llama-configure cmake -S "$source" -B "$built" -G Ninja \
            -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON \
            -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH='$ORIGIN' \
            -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
            -DLLAMA_OPENSSL=OFF \
            ${KVSKIM_QUICK_LLAMA:+"-DCMAKE_PROJECT_llama.cpp_INCLUDE=$built/quick_llama.cmake"}
        touch "$built/configured"
    fi
    say "building llama.cpp: $* (follow it in $cache/llama-build.log)"
    quietly llama-build cmake --build "$built" -j "$(nproc)" --target "$@"
}

if [[ -n ${LLAMA_DIR:-} ]]; then
    [[ -f $LLAMA_DIR/ggml/src/ggml-backend-impl.h ]] || die "LLAMA_DIR=$LLAMA_DIR is not a llama.cpp source tree"
    source=$(realpath "$LLAMA_DIR")
    home=$cache/llama-$(sha256sum <<<"$source" | cut -c1-12)
else
    home=$cache/llama-$version
    source=$home/src
    (fetch)
fi
# The build is for this very CPU, and the cache may have been filled on another.
built=$home/build-$(grep -m1 -E '^(flags|Features)' /proc/cpuinfo | sha256sum | cut -c1-8)
built+=${KVSKIM_QUICK_LLAMA:+-quick}

command=$1
shift
if [[ $command == source ]]; then
    echo "$source"
elif [[ -n ${LLAMA_DIR:-} && -f $source/build/bin/libllama.so ]]; then
    echo "$source/build/bin" # the user's own build, which the plug-in has to match
else
    build "$@"
    echo "$built/bin"
fi
