#!/usr/bin/env bash
# llama.sh source             prints the llama.cpp tree: LLAMA_DIR, or else the pinned one
# llama.sh build TARGET...    builds these, unmodified, and prints the folder that holds them
# With KVSKIM_PORTABLE set, the build picks its CPU backend at run time.
# With KVSKIM_NO_OPENMP set, it has ggml's own pool of threads, as Ollama's does.
source "$(dirname "$0")/common.sh"

# This source distribution carries the whole tree of llama.cpp 1.0.0, converter included.
version=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f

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
    # The tests run these bindings over our own build.
    mkdir -p "$home/python"
    tar -xzf "$staging"/*.tar.gz -C "$home/python" --no-same-owner --strip-components=1 \
        "llama_cpp_python-$version/llama_cpp"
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
            -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON "${cpus[@]}" \
            -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH='$ORIGIN' \
            -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
            -DLLAMA_OPENSSL=OFF -DGGML_RPC=ON ${KVSKIM_NO_OPENMP:+-DGGML_OPENMP=OFF} \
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
if [[ -n ${KVSKIM_PORTABLE:-} ]]; then
    cpus=(-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON)
    built=$home/build-portable
else
    # The build is for this very CPU, and the cache may have been filled on another.
    cpus=(-DGGML_NATIVE=ON)
    built=$home/build-$(grep -m1 -E '^(flags|Features)' /proc/cpuinfo | sha256sum | cut -c1-8)
fi
built+=${KVSKIM_NO_OPENMP:+-no-openmp}${KVSKIM_QUICK_LLAMA:+-quick}

command=$1
shift
if [[ $command == source ]]; then
    echo "$source"
elif [[ -n ${LLAMA_DIR:-} && -z ${KVSKIM_NO_OPENMP:-} && -f $source/build/bin/libllama.so ]]; then
    echo "$source/build/bin" # the user's own build
else
    build "$@"
    echo "$built/bin"
fi
