# The newest Python that the wheel is tried on.
name: onnxd-newest-python
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
