#!/usr/bin/env bash
# gpu_check.sh [BENCHMARK_OPTION...]: tests and times the kernels on a GPU, and downloads nothing.
# It needs CMake, the CUDA toolkit, and a python3 with PyTorch, transformers and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/gpu
tests=$folder/tests/cuda/test_gpu

cmake -S . -B $folder -DKVSKIM_GPU_TESTS=ON --log-level=WARNING
cmake --build $folder -j "$(nproc)"
status=0
$tests || status=$?
((status != 77)) || exit 1 # there is no GPU

# The package, laid out by hand: pip would fetch its build tools.
export PYTHONPATH=$PWD/$folder/python
rm -rf "$PYTHONPATH"
mkdir -p "$PYTHONPATH/kvskim-0.dist-info"
printf 'Metadata-Version: 2.1\nName: kvskim\nVersion: 0\n' >"$PYTHONPATH/kvskim-0.dist-info/METADATA"
cp -r python/kvskim "$PYTHONPATH"
install -D $folder/lib/libkvskim.so -t "$PYTHONPATH/kvskim/lib"

# Every part runs, whatever the others found.
summary=("kernel tests and graph replay: exit status $status")
part() {
    local own=0
    "${@:2}" || own=$?
    summary+=("$1: exit status $own")
    status=$((status || own))
}
for tool in memcheck racecheck synccheck; do
    part $tool compute-sanitizer --tool $tool --error-exitcode 1 --print-limit 5 $tests
done
part "Python tests" python3 -m pytest -q python/tests/test_cuda_layer.py python/tests/test_gpu_models.py
part benchmark python3 bench/bench_gpu.py "$@"
printf '%s\n' "${summary[@]}"
exit $status
