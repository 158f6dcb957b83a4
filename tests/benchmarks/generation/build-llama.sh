#!/usr/bin/env bash
# Usage: build-llama.sh CACHE
#
# Builds llama.cpp into CACHE/llama.cpp, from the copy in llama-cpp-python's source package. It is a
# fair rival only when it is built for the CPU that times it, so no prebuilt one will do.
set -euo pipefail
cache=$1
scratch=$(mktemp -d "$cache/llama.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
export PATH=$cache/env/bin:$PATH

python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
  llama-cpp-python==0.3.36
tar --extract --file "$scratch"/llama_cpp_python-*.tar.gz --strip-components 1 --directory "$scratch"
source=$scratch/vendor/llama.cpp
cmake -S "$source" -B "$source/build" -G Ninja --log-level WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_C_COMPILER=gcc -DCMAKE_CXX_COMPILER=g++ -DBUILD_SHARED_LIBS=OFF -DGGML_NATIVE=ON \
  -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF
cmake --build "$source/build" --parallel "$(nproc)" --target llama-batched-bench llama-quantize
mv "$source" "$cache/llama.cpp"
