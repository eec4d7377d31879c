name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # tests/release runs the released commit
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The runner has Chromium, kubectl and ip. A test whose program is missing is skipped, and listed.
      - name: Provide Prometheus, docker-compose and user namespaces
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends prometheus
          sudo ln -sf /usr/libexec/docker/cli-plugins/docker-compose /usr/local/bin/docker-compose
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test
        env:
          PIP_NO_CACHE_DIR: "1"  # torch's CUDA build takes several GB, and the runner's disk is small
          PYTEST_ADDOPTS: -rs
