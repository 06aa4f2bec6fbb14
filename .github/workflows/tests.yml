name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple silicon. Its virtual GPU may refuse our kernels; the tests then pass on the ops route.
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a git URL cannot be installed from a shallow clone
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
      - name: Show which kernels this machine accepts
        run: uv run kev-mlx doctor
      - run: bash .ci/run

  # Needs no GPU, so it holds even where the virtual one refuses our kernels.
  metal-compiler:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
      - run: uv run kev-mlx doctor --export-kernels "$RUNNER_TEMP/kernels"
      - name: Compile every kernel variant, in the Metal of macOS 14 and of macOS 15
        run: |
          status=0
          for source in "$RUNNER_TEMP"/kernels/*.metal; do
            for standard in metal3.1 metal3.2; do
              echo "$standard ${source##*/}"
              xcrun -sdk macosx metal -std="$standard" -fno-fast-math -c "$source" -o "$RUNNER_TEMP/kernel.air" || status=1
            done
          done
          exit "$status"

  real-weights:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
      - name: Download Kev-0.8B, and compare it with the recorded probabilities
        run: uv run pytest -m real --numprocesses=0 -rA tests/test_real_weights.py
