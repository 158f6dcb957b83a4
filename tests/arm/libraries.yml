# What the kernels link, for `make test-arm`. It is installed for the platform linux-aarch64.
name: onnxd-arm-libraries
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libhwy=1.3
  - libabseil=20260107.1
  - libprotobuf=6.33.5  # For utf8_range.
