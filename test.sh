#!/usr/bin/env bash
# Sets up .venv if need be, then runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

is_supported_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

# A .venv of an older Python, or one whose scripts no longer run, is rebuilt.
if ! is_supported_python .venv/bin/python || ! .venv/bin/pip --version >/dev/null 2>&1; then
    python=python3
    is_supported_python "$python" || python=python3.15
    if ! is_supported_python "$python"; then
        echo "test.sh needs Python 3.15 or later on PATH, as python3 or python3.15." >&2
        exit 1
    fi
    "$python" -m venv --clear .venv
fi
export PATH="$PWD/.venv/bin:$PATH"
# pip compiles no bytecode here. Unless Python caches it, every interpreter that a test starts
# compiles torch and transformers again, in 10 s.
unset PYTHONDONTWRITEBYTECODE
# llama-cpp-python compiles llama.cpp; the tests need none of its image support.
export CMAKE_ARGS="-DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_INCLUDE=$PWD/.ci/llama-cpp.cmake'"
pip_install=(pip install --quiet --no-compile)

# Tests load directories into vLLM's model classes. They use only the Python files of its wheel, so
# neither its platform nor its pins of Python and torch apply.
install_vllm() {
    local vllm=vllm==0.36.0
    local imports=(cachetools cbor2 einops msgspec pillow py-cpuinfo pybase64 pyzmq timm torchvision)
    if [ "$(cat .venv/vllm/installed 2>/dev/null)" != "$vllm ${imports[*]}" ]; then
        rm -rf .venv/vllm
        local install=("${pip_install[@]}" --no-deps --target .venv/vllm)
        "${install[@]}" --ignore-requires-python --platform manylinux_2_28_x86_64 "$vllm"
        "${install[@]}" --upgrade "${imports[@]}"
        echo "$vllm ${imports[*]}" >.venv/vllm/installed
    fi
}

# The pages are tested in a real browser.
install_chromium() {
    if ! command -v chromium google-chrome >/dev/null && [ "$EUID" = 0 ]; then
        apt-get update -qq
        apt-get install -qq --no-install-recommends chromium >/dev/null
    fi
}

# Runs each named function in the background, and fails if any of them does.
run_concurrently() {
    local name pid pids=() status=0
    for name in "$@"; do
        "$name" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do
        wait "$pid" || status=$?
    done
    return "$status"
}

# These two install different packages. The build yields the cores to pip, which uses only one.
install_llama_cpp() { nice "${pip_install[@]}" --no-deps llama-cpp-python; }
install_menobit() { "${pip_install[@]}" --editable .; }
run_concurrently install_llama_cpp install_menobit install_vllm install_chromium
"${pip_install[@]}" --editable ".[test]"

ruff check
ruff format --check
lint-imports
# mypy takes one core. Meanwhile the other compiles the bytecode that each worker would.
import_libraries() { python -c "import menobit.report.saving"; }
run_concurrently mypy import_libraries
# A process for each core. The tests of threading ask for their own threads. A file stays in one
# process, so that its fixtures and kernels are built once.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
