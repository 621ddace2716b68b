name: tests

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
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - name: All but the cluster tests, as root, since some make namespaces and act as other users
        run: sudo env CI=true "PATH=$PATH" make test ARGS=--ignore=tests/e2e
      - run: sudo env CI=true "PATH=$PATH" make test-vllm test-sglang

  pythons:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: sudo env CI=true "PATH=$PATH" make test-pythons
