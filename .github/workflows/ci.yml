name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: .ci/run

  # These machines need no make. They run the tests of what differs between systems.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install --editable ".[dev]"
      - run: ampclas train train.epochs=1 device=cpu
      - run: >-
          python -m pytest -q -n 2 --dist loadfile
          tests/kernels/test_building.py
          tests/kernels/test_cpu_products.py
          tests/kernels/test_cpu_paths.py
          tests/commands/test_systems.py
          tests/commands/test_resume.py
          tests/paddleclas/test_command.py
          tests/data/test_cache.py
          tests/data/test_files.py
          tests/data/test_lists.py
          tests/data/test_order.py
          tests/data/test_splits.py
          tests/data/test_tables.py
          tests/data/test_workers.py
