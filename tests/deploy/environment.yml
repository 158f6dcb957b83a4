# The real programs that `make test-deploy` tries the deployment files on.
name: onnxd-deploy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - kubernetes-helm=4.2
  - kubernetes-server=1.34
  - kubernetes-client=1.34
  - etcd=3.4
  - minio-server=2025.01.20.14.49.07
  - prometheus=2.34
  - nginx=1.31
  - otel-tui=0.7.1
  - actionlint=1.7
  - shellcheck=0.11
  - zsh=5.9
  - fish=4.6
