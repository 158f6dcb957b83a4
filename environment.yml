# What building and testing onnxd needs, but for ONNX, which scripts/build-onnx.sh adds. `make`
# installs both on first use.
name: onnxd
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - tbb-devel=2023.1
  - libhwy=1.4
  - libutf8proc=2.11
  - spdlog=1.17
  - prometheus-cpp=1.3
  - cli11=2.7
  - simdjson=4.6
  - libboost-headers=1.91
  - indicators=2.3
  - zlib=1.3
  - libjemalloc=5.3
  - libzip=1.12.1
  - pcre2=10.47
  - libjpeg-turbo=3.2
  - libpng=1.6
  - libwebp-base=1.6
  - libsndfile=1.2
  - libogg=1.3
  - mpg123=1.33
  - soxr=0.1
  - aws-c-s3=1.0
  - gxx=14.4
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mold=2.40
  - patchelf=0.19
  - gtest=1.18
  - clang-tools=22.1.0
  - clang-22=22.1.0  # For the built-in headers that clang-tidy needs.
  - python=3.12
  - pip=26.2
