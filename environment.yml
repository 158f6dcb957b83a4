# Everything that building and testing onnxd needs. `make` installs it on first use.
name: onnxd
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - libonnx=1.22.0
  - tbb-devel=2023.1
  - libhwy=1.4
  - spdlog=1.17
  - prometheus-cpp=1.3
  - cli11=2.7
  - simdjson=4.6
  - libboost-headers
  - indicators
  - zlib
  - gxx=14
  - cmake
  - ninja
  - ccache
  - mold
  - gtest=1.18
  - clang-tools=22.1
  - python=3.12
  - pip
