# The compiler of the sanitized builds. It uses the standard library of the main environment.
name: onnxd-sanitizers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-22=22.1.0
  - compiler-rt22=22.1.0
  - llvm-tools-22=22.1.0  # For the names in stack traces.
