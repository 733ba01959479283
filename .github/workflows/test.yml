name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RNNPRIMS_TEST_SLOW: 1

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      RNNPRIMS_CACHE_DIR: ${{ github.workspace }}/build/kernels
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: The README's test command
        if: runner.os != 'Windows'
        run: python3 -m venv .venv-test && .venv-test/bin/pip install -q -e ".[test]" && .venv-test/bin/pytest -n 2
      - name: The README's test command for Windows
        if: runner.os == 'Windows'
        shell: cmd
        run: python -m venv .venv-test && .venv-test\Scripts\pip install -q -e ".[test]" && .venv-test\Scripts\pytest -n 2
