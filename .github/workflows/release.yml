name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  tested:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ./run test
      - run: ./run dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-linux-x86-64
          path: dist
      - uses: actions/upload-artifact@v4
        with:
          name: page
          path: recorder/python/whyoom/page.html
  others:
    needs: tested
    strategy:
      matrix:
        include:
          - os: ubuntu-24.04-arm
            options: --zig --compatibility manylinux_2_28
          - os: macos-latest
          - os: windows-latest
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The page is the same everywhere, and only Linux can record its samples.
      - uses: actions/download-artifact@v4
        with:
          name: page
          path: recorder/python/whyoom
      - run: pip install --requirement tools/requirements-build.txt ziglang
      - run: maturin build --release --out dist ${{ matrix.options }}
      - run: pip install dist/*.whl && whyoom report tests/fixtures/v2/recorded.whyoom
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
  release:
    needs: others
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
