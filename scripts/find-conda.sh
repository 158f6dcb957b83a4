#!/usr/bin/env bash
# Prints the path of micromamba, mamba or conda. With none on PATH, it downloads a pinned micromamba
# into the cache folder and checks its digest.
#
# A mirror can be given as MICROMAMBA_URL, and another build's digest as MICROMAMBA_SHA256.
set -euo pipefail

for program in micromamba mamba conda; do
  command -v "$program" && exit
done

release=2.9.0-0
case "$(uname -sm)" in
  "Linux x86_64")
    platform=linux-64
    digest=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3 ;;
  "Linux aarch64")
    platform=linux-aarch64
    digest=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7 ;;
  *)
    echo "onnxd builds on Linux for x86_64 and aarch64, but this is $(uname -sm)." >&2
    exit 1 ;;
esac
releases=https://github.com/mamba-org/micromamba-releases/releases/download
url=${MICROMAMBA_URL:-$releases/$release/micromamba-$platform}
digest=${MICROMAMBA_SHA256:-$digest}
target=${XDG_CACHE_HOME:-$HOME/.cache}/onnxd/micromamba-$release/micromamba

if [ ! -x "$target" ]; then
  echo "Downloading $url" >&2
  mkdir -p "$(dirname "$target")"
  trap 'rm -f "$target.part"' EXIT
  if ! curl --fail --silent --show-error --location --output "$target.part" "$url"; then
    echo "Could not download micromamba. Put micromamba, mamba or conda on PATH and try again." >&2
    exit 1
  fi
  read -r found _ < <(sha256sum "$target.part")
  if [ "$found" != "$digest" ]; then
    echo "$url should have the SHA-256 digest $digest, but has $found." >&2
    exit 1
  fi
  chmod +x "$target.part"
  mv "$target.part" "$target"
fi
echo "$target"
