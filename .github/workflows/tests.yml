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
