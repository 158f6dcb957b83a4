# Other projects' programs, for `make test-clients`.
name: onnxd-clients
channels:
  - conda-forge
  - nodefaults
dependencies:
  - grpcurl=1.9.3
  # perf_analyzer needs newer libraries than many systems have.
  - sysroot_linux-64=2.39
  - libstdcxx=16.2
  - libzlib=1.3
  - openssl=3.6
