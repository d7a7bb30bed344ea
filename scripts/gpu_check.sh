#!/usr/bin/env bash
# gpu_check.sh [BENCHMARK_OPTION...]: tests and times the kernels on a GPU, and downloads nothing.
# It needs CMake, the CUDA toolkit, and a python3 with PyTorch, transformers and pytest.
# Every part runs, whatever the others found, and all end within CHECK_SECONDS.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
folder=$(realpath -m "${CHECK_FOLDER:-build/gpu}")
report=${REPORT:-$folder/report.md}
logs=$folder/logs
tests=$folder/tests/cuda/test_gpu
limit=${CHECK_SECONDS:-570}
SECONDS=0
rm -rf "$logs"
mkdir -p "$logs"

# part NAME PERCENT COMMAND...: stops the command after that share of the limit, or at the limit.
part() {
    local began=$SECONDS seconds=$((limit * $2 / 100)) status=124 outcome
    ((seconds < limit - began)) || seconds=$((limit - began))
    : >"$logs/$1.log"
    if ((seconds > 0)); then
        timeout -k 5 "$seconds" "${@:3}" >"$logs/$1.log" 2>&1
        status=$?
    fi
    case $status in
    0) outcome=passed ;;
    77) outcome=SKIPPED ;;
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
        if [[ ! -s $log ]] || { grep -q '| passed |' "$row" && [[ $row != */@(speed|python|transformers).row ]]; }; then continue; fi
        printf '\n## %s\n\n' "$(basename "$row" .row)"
        tail -n 100 "$log" | sed 's/^/    /'
    done
}

# The package, laid out by hand: pip would fetch its build tools.
lay_out_package() {
    local home=$folder/python
    rm -rf "$home"
    mkdir -p "$home/kvskim-0.dist-info"
    printf 'Metadata-Version: 2.1\nName: kvskim\nVersion: 0\n' >"$home/kvskim-0.dist-info/METADATA"
    cp -r python/kvskim "$home"
    install -D "$folder/lib/libkvskim.so" -t "$home/kvskim/lib"
    export PYTHONPATH=$home${PYTHONPATH:+:$PYTHONPATH}
}

if ! card=$(nvidia-smi -i 0 --query-gpu=name,driver_version,compute_cap --format=csv,noheader 2>&1); then
    echo "kvskim: nvidia-smi finds no GPU: $card" >&2
    exit 1
fi
capability=${card##* }
if part configure 20 cmake -S . -B "$folder" -DKVSKIM_GPU_TESTS=ON -DCMAKE_CUDA_ARCHITECTURES="${capability/./}" &&
    part build 40 cmake --build "$folder" -j "$(nproc)" --target test_gpu kvskim &&
    part list 10 "$tests" --list; then
    names=$(<"$logs/list.log")
    lay_out_package
    part speed 30 python3 -u bench/bench_gpu.py "$@" # with the card to itself
    each_test correctness 10 &
    for tool in memcheck racecheck synccheck; do
        each_test $tool 10 compute-sanitizer --tool $tool --error-exitcode 1 --print-limit 5 \
            --require-cuda-init no &
    done
    part python 100 python3 -m pytest -q python/tests/test_cuda_layer.py &
    part transformers 100 sh -c 'python3 -c "import kvskim._switch as own; own._check_version()" || exit 77
        exec python3 -m pytest -q python/tests/test_gpu_models.py' &
    wait
fi
write_report | tee "$report" | grep -v '| passed |'
echo "The whole report is in $report"
! grep -qv '| passed |' "$logs"/*.row
