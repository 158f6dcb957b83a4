# PyTorch comes from conda-forge, whose CPU build is a tenth of the size of PyPI's.
name: onnxd-models
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip=26.2
  - numpy=2.5
  - pytorch-cpu=2.13.0
  - torchvision=0.28.0=cpu*
