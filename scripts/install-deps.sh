#!/usr/bin/env bash
# Installs sets of dependencies under the user's cache folder. A set whose list has not changed is
# left alone, and one whose list has changed is updated in place.
#
#   build    env/          compiler, libraries and linters
#   onnx     env/          ONNX's C++ library, built from source; needs `build`
#   test     venv-test/, onnx-pytorch-cases/  Python test tools and test data; needs `build`
#   nanobind venv-test/    only nanobind, which the Python module is compiled with; needs `build`
#   wheel    env-oldest-python/, env-newest-python/, venv-wheel/  what the wheel is tried with
#   sanitizers  env-sanitizers/  Clang, with its sanitizers and libFuzzer
#   models   venv-models/  exporters and rival runtimes
#   rivals   venv-rivals/  Optimum, and rival embedding servers; needs `models`
#   llama    llama.cpp/    a rival, built from source for this CPU; needs `build`
#   deploy   env-deploy/   Helm, Kubernetes, Prometheus and a load balancer
#   clients  venv-clients/, env-clients/, perf-analyzer/  other projects' clients; needs `build`
#   arm      env-arm/, env-arm-libraries/, googletest/  a cross-compiler, qemu and aarch64 libraries
set -euo pipefail
cd "$(dirname "$0")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/onnxd
mkdir -p "$cache"

conda_packages() {
  local prefix=$1 list=$2 conda action=create
  conda=$(scripts/find-conda.sh)
  [ -d "$prefix/conda-meta" ] && action=update
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$conda" env "$action" --prefix "$prefix" --file "$list"
}

python_packages() {
  local prefix=$1 list=$2
  [ -x "$prefix/bin/python" ] || "$cache/env/bin/python" -m venv "$prefix"
  "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps --requirement "$list"
  # ONNX Runtime and the Hugging Face client report their use to their makers unless told not to.
  echo "import os; os.environ.update(ORT_DISABLE_TELEMETRY='1', HF_HUB_DISABLE_TELEMETRY='1')" \
    >"$prefix/lib/python3.12/site-packages/no_telemetry.pth"
}

# Takes one file or folder out of a Debian package, which needs no root.
debian_path() {
  local package=$1 path=$2 target=$cache/$3 scratch
  [ -e "$target" ] && return
  scratch=$(mktemp -d)
  (cd "$scratch" && { apt-get download "$package" || { apt-get update && apt-get download "$package"; }; })
  dpkg-deb --extract "$scratch/$package"_*.deb "$scratch"
  mv "$scratch/$path" "$target"
  rm -r "$scratch"
}

install_lists() {
  local prefix=$cache/$1 list
  shift
  cat "$@" | cmp --silent - "$prefix/.installed" && return
  for list in "$@"; do
    echo "Installing $list into $prefix"
    case $list in
      *.yml) conda_packages "$prefix" "$list" ;;
      *.txt) python_packages "$prefix" "$list" ;;
    esac
  done
  cat "$@" >"$prefix/.installed"
}

# It is built again when the libraries that it links may have changed.
onnx_library() {
  local inputs=(scripts/onnx-source.txt scripts/build-onnx.sh) mark=$cache/env/.onnx-installed
  local protobuf=("$cache"/env/conda-meta/libprotobuf-*.json)
  cat "${inputs[@]}" "${protobuf[@]}" | cmp --silent - "$mark" && return
  echo "Building ONNX into $cache/env"
  scripts/build-onnx.sh "$cache/env" scripts/onnx-source.txt
  cat "${inputs[@]}" "${protobuf[@]}" >"$mark"
}

# The backend cases that were exported from PyTorch, which ONNX 1.22 ships and 1.24 does not.
onnx_pytorch_cases() {
  local target=$cache/onnx-pytorch-cases scratch
  [ -d "$target" ] && return
  scratch=$(mktemp -d "$target.XXXXXX")
  "$cache/env/bin/python" -m pip install --quiet --no-deps --no-compile --root-user-action=ignore \
    --only-binary :all: --target "$scratch/package" onnx==1.22.0
  mv "$scratch"/package/onnx/backend/test/data/pytorch-* "$scratch"
  rm -r "$scratch/package"
  mv "$scratch" "$target"
}

# NVIDIA builds it for a newer C library than many systems have, so it runs on env-clients' own.
perf_analyzer() {
  [ -d "$cache/perf-analyzer" ] || "$cache/env/bin/python" -m pip install --quiet --no-deps \
    --root-user-action=ignore --platform manylinux_2_38_x86_64 --only-binary :all: \
    --target "$cache/perf-analyzer" perf-analyzer==2.60.0
}

# Checkouts share the cache, so only one installs at a time.
exec 9>"$cache/install.lock"
flock 9

for set in "$@"; do
  case $set in
    build) install_lists env environment.yml ;;
    onnx) onnx_library ;;
    clients)
      install_lists venv-clients tests/clients/requirements.txt
      install_lists env-clients tests/clients/environment.yml
      perf_analyzer
      ;;
    test)
      install_lists venv-test tests/requirements.txt
      onnx_pytorch_cases
      ;;
    nanobind) python_packages "$cache/venv-test" <(grep '^nanobind==' tests/requirements.txt) ;;
    wheel)
      install_lists env-oldest-python tests/wheel/oldest-python.yml
      install_lists env-newest-python tests/wheel/newest-python.yml
      install_lists venv-wheel tests/wheel/requirements.txt
      ;;
    sanitizers) install_lists env-sanitizers tests/fuzz/environment.yml ;;
    models) install_lists venv-models tests/models/environment.yml tests/models/requirements.txt ;;
    rivals)
      [ -x "$cache/venv-rivals/bin/python" ] ||
        "$cache/venv-models/bin/python" -m venv --system-site-packages "$cache/venv-rivals"
      install_lists venv-rivals tests/benchmarks/serving/requirements.txt
      ;;
    llama) [ -d "$cache/llama.cpp" ] || tests/benchmarks/generation/build-llama.sh "$cache" ;;
    deploy)
      install_lists env-deploy tests/deploy/environment.yml
      # conda-forge's Prometheus comes without it.
      debian_path prometheus usr/bin/promtool env-deploy/bin/promtool
      ;;
    arm)
      install_lists env-arm tests/arm/environment.yml
      CONDA_SUBDIR=linux-aarch64 install_lists env-arm-libraries tests/arm/libraries.yml
      debian_path googletest usr/src/googletest googletest
      ;;
    *) echo "Usage: $0 [build|onnx|test|nanobind|wheel|sanitizers|models|rivals|llama|deploy|clients|arm]..." >&2; exit 2 ;;
  esac
done
