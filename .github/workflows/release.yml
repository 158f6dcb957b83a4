# A tag such as v0.1.0 builds the wheel, the archive and the image, and drafts a GitHub release of
# them. Nothing goes to PyPI or to an image registry.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  wheel-and-archive:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      # conda picks the newest sysroot that the host allows, and the binaries then need that glibc.
      CONDA_OVERRIDE_GLIBC: "2.34"
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests install from a clone of this checkout.
          fetch-depth: 0
          persist-credentials: false
      - name: Check that the tag is the project's version
        run: grep --fixed-strings "project(onnxd VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - name: Let the tests hide the build environment, in a user namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test
      - run: make test-wheel
      - run: make test-package
      - name: Gather the files
        run: mkdir build/release && cp build/wheel/*.whl build/package/*.tar.gz build/release
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-and-archive
          path: build/release
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image, try it, and save it
        run: |
          version=${GITHUB_REF_NAME#v}
          make image IMAGE="onnxd:$version"
          docker run --rm --read-only "onnxd:$version" onnxd check /opt/onnxd/share/digits.onnx
          docker save --output "onnxd-$version-image.tar" "onnxd:$version"
          gzip "onnxd-$version-image.tar"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: onnxd-*-image.tar.gz
          if-no-files-found: error

  draft:
    needs: [wheel-and-archive, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum onnxd-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes onnxd-* SHA256SUMS
