name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - command: make demo
          - command: make test EXTRAS=torch
            packages: dataset-fashion-mnist
          - command: make test-native COMPILER=g++
          - command: make test-tsan COMPILER=clang++
            packages: clang libclang-rt-dev
          - command: CXX=clang++ make test-install ARGS=wheel
            packages: clang
          - command: make test-arm
            packages: g++-aarch64-linux-gnu qemu-user
          - command: make test-macos
          - command: make test-package
          - command: make test-lowest
          - command: make bench-gpu-paper
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # The last is python3; test-package also uses python3.13.
          python-version: |
            3.13
            3.11
      - if: matrix.packages
        run: sudo apt-get update && sudo apt-get install --yes ${{ matrix.packages }}
      - run: ${{ matrix.command }}
        env:
          # PyPI's PyTorch brings several gigabytes of CUDA libraries.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
