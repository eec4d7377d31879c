name: Test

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
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # A test whose program is missing is skipped, and listed.
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus
      - run: scripts/test
        env:
          PYTEST_ADDOPTS: -rs
