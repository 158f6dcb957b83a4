# The cross-compiler and the emulator of `make test-arm`.
name: onnxd-arm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-aarch64=14.3
  - qemu-execve-aarch64=10.2
