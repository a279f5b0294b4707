# Runs the README's two commands on each system.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-latest]
        python: ["3.11"]
        include:
          - system: ubuntu-latest
            python: "3.14"
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    env:
      OMP_WAIT_POLICY: passive # two tests run at once, so a thread of torch that waits must give up its core
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Train CartPole
        run: python bootstrap.py rltrain config/ppo/CartPole.yaml --run-id cartpole
      - name: Run the tests
        run: python bootstrap.py pytest -n 2
