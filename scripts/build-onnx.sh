#!/usr/bin/env bash
# Usage: build-onnx.sh PREFIX REQUIREMENT_FILE
#
# Builds ONNX's C++ library from its source package on PyPI, and installs it into the conda
# environment PREFIX. conda-forge's libonnx is some releases behind, and the library's schemas decide
# which opsets onnxd accepts.
set -euo pipefail
prefix=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PATH=$prefix/bin:$PATH

python -m pip download --quiet --no-deps --no-binary onnx --requirement "$2" --dest "$scratch"
tar --extract --file "$scratch"/onnx-*.tar.gz --strip-components 1 --directory "$scratch"
# Nearly every file includes these headers, and parsing them is a large part of its cost.
echo 'cmake_language(DEFER CALL target_precompile_headers onnx PRIVATE
  <onnx/defs/schema.h> <onnx/defs/function.h>)' >"$scratch/precompile.cmake"
# The library only registers schemas and parses protos, so -O1 saves build time and loses nothing.
cmake -S "$scratch" -B "$scratch/build" -G Ninja --log-level WARNING \
  -DCMAKE_CXX_COMPILER=g++ -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" \
  -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib \
  -DCMAKE_INSTALL_MESSAGE=NEVER -DCMAKE_INSTALL_RPATH='$ORIGIN' -DBUILD_SHARED_LIBS=ON \
  -DONNX_ML=ON -DONNX_USE_PROTOBUF_SHARED_LIBS=ON -DONNX_GEN_PB_TYPE_STUBS=OFF \
  -DCMAKE_PROJECT_INCLUDE="$scratch/precompile.cmake"
cmake --build "$scratch/build" --target install
install -D --mode 644 "$scratch/LICENSE" "$prefix/share/licenses/onnx/LICENSE"
