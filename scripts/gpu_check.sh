#!/usr/bin/env bash
# gpu_check.sh [BENCHMARK_OPTION...]: tests and times the kernels on a GPU, and downloads nothing.
# It needs CMake and the CUDA toolkit. A part that needs more than the machine has is reported as not
# run. The others run whatever any has found, and all end within CHECK_SECONDS.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
folder=$(realpath -m "${CHECK_FOLDER:-build/gpu}")
report=${REPORT:-$folder/report.md}
logs=$folder/logs
kit=$(realpath -m "${CHECK_KIT:-build/gpu-kit}")
tests=$folder/tests/cuda/test_gpu
limit=${CHECK_SECONDS:-570}
SECONDS=0
rm -rf "$logs"
mkdir -p "$logs"

# part NAME PERCENT COMMAND...: stops the command after that share of the limit, or at the limit.
part() {
    local began=$SECONDS seconds=$((limit * $2 / 100)) status=77 outcome
    ((seconds < limit - began)) || seconds=$((limit - began))
    echo "No time was left." >"$logs/$1.log"
    if ((seconds > 0)); then
        timeout -k 5 "$seconds" "${@:3}" >"$logs/$1.log" 2>&1
        status=$?
    fi
    # compute-sanitizer says this where the system does not let it watch the card.
    if grep -q "Error: Device not supported" "$logs/$1.log"; then status=77; fi
    case $status in
    0) outcome=passed ;;
    77 | 127) outcome="NOT RUN" ;;
    124 | 137) outcome="OUT OF TIME" ;;
    *) outcome="FAILED ($status)" ;;
    esac
    echo "| $1 | $outcome | $((SECONDS - began)) |" | tee "$logs/$1.row" >&2
    return $status
}

# Each in a process of its own, since a failed test ends the program.
each_test() {
    local name
    for name in $names; do part "$1 $name" "$2" "${@:3}" "$tests" "$name"; done
}

write_report() {
    local row log
    printf '# kvskim on a GPU\n\n%s\n\n' "$card"
    printf '| Part | Outcome | Seconds |\n|---|---|---|\n'
    cat "$logs"/*.row
    for row in "$logs"/*.row; do
        log=${row%.row}.log
        if [[ ! -s $log ]] || { grep -q '| passed |' "$row" && [[ $row != */@(speed|threads|python|transformers).row ]]; }; then continue; fi
        printf '\n## %s\n\n' "$(basename "$row" .row)"
        tail -n 100 "$log" | sed 's/^/    /'
    done
}

# The package, laid out by hand: pip would fetch its build tools.
lay_out_package() {
    local home=$folder/python wheel
    rm -rf "$home"
    mkdir -p "$home"
    cp -r python/kvskim "$home"
    install -D "$folder/lib/libkvskim.so" -t "$home/kvskim/lib"
    for wheel in "$kit"/*.whl; do [[ ! -f $wheel ]] || python3 -m zipfile -e "$wheel" "$home"; done
    export PYTHONPATH=$home${PYTHONPATH:+:$PYTHONPATH}
}

# python_part NAME PERCENT NEEDS ARGUMENT...: it is not run if the Python in NEEDS fails.
python_part() {
    part "$1" "$2" sh -c 'python3 -c "$0" || exit 77; exec python3 -u "$@"' "${@:3}"
}

if ! card=$(nvidia-smi -i 0 --query-gpu=name,driver_version,compute_cap --format=csv,noheader 2>&1); then
    echo "kvskim: nvidia-smi finds no GPU: $card" >&2
    exit 1
fi
capability=${card##* }
if [[ ! -f $folder/CMakeCache.txt ]] && command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi
torch='import torch; assert torch.cuda.is_available(), "PyTorch sees no GPU"'
rows=()
if [[ -f $kit/rows ]]; then rows=(--rows "$kit/rows"); fi
if part configure 20 cmake -S . -B "$folder" -DKVSKIM_GPU_TESTS=ON -DCMAKE_CUDA_ARCHITECTURES="${capability/./}" &&
    part build 40 cmake --build "$folder" -j "$(nproc)" --target test_gpu kvskim &&
    part list 10 "$tests" --list; then
    names=$(<"$logs/list.log")
    lay_out_package
    # Each with the machine to itself.
    python_part speed 30 "$torch" bench/bench_gpu.py "${rows[@]}" "$@"
    python_part threads 15 "import numpy" bench/bench_threads.py
    each_test correctness 10 &
    for tool in memcheck racecheck synccheck; do
        each_test $tool 10 compute-sanitizer --tool $tool --error-exitcode 1 --print-limit 5 \
            --require-cuda-init no &
    done
    python_part python 100 "$torch; import pytest, transformers" \
        -m pytest -q python/tests/test_cuda_layer.py &
    python_part transformers 100 "$torch; import pytest, kvskim._switch as own; own._check_version()" \
        -m pytest -q python/tests/test_gpu_models.py &
    wait
fi
write_report | tee "$report" | grep -v '| passed |'
echo "The whole report is in $report"
# It passes if nothing failed, and at least the kernels' own tests all ran.
! grep -qvE '\| (passed|NOT RUN) \|' "$logs"/*.row && [[ -n ${names:-} ]] &&
    ! grep -q '| NOT RUN |' "$logs"/correctness*.row
