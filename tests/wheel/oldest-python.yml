# The oldest Python that the wheel supports.
name: onnxd-oldest-python
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
