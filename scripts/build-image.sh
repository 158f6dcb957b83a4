#!/usr/bin/env bash
# Builds the Dockerfile as the image named by $1. Further arguments go to the builder.
#
# Where no Docker engine runs, it uses buildah on two bases made with debootstrap. That needs root
# and Debian's packages, but no daemon and no image registry.
set -euo pipefail
cd "$(dirname "$0")/.."
image=$1
shift

if docker info >/dev/null 2>&1; then
  exec docker build --tag "$image" "$@" .
fi

echo "No Docker engine answers, so building with buildah."
if ! command -v buildah >/dev/null || ! command -v debootstrap >/dev/null; then
  apt-get update && apt-get install --yes --no-install-recommends buildah debootstrap
fi
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker STORAGE_DRIVER=vfs
cache=${XDG_CACHE_HOME:-$HOME/.cache}
debian=$cache/onnxd/debian-root

if [ ! -d "$debian" ]; then
  rm -rf "$debian.part"
  mkdir -p "$debian.part"
  debootstrap --variant=minbase --include=ca-certificates,make bookworm "$debian.part"
  mv "$debian.part" "$debian"
fi

fill_build_base() {
  cp -a "$debian/." "$1"
  cp "$(scripts/find-conda.sh)" "$1/usr/local/bin/"
  cp -r /usr/local/share/ca-certificates "$1/usr/local/share/"
  chroot "$1" update-ca-certificates
}

fill_run_base() {
  dpkg-deb --extract "$debian"/var/cache/apt/archives/libc6_*.deb "$1"
  rm -r "$1"/usr/lib/*/gconv
}

for base in build run; do
  buildah inspect --type image "localhost/onnxd-$base-base" >/dev/null 2>&1 && continue
  container=$(buildah from scratch)
  "fill_${base}_base" "$(buildah mount "$container")"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" "localhost/onnxd-$base-base"
done

buildah build --tag "$image" --network host --pull-never \
  --build-arg BUILD_BASE=localhost/onnxd-build-base \
  --build-arg RUN_BASE=localhost/onnxd-run-base "$@" .
