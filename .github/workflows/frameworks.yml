# Runs each framework's newest release against the recorded results. A job fails if behaviour has
# changed, and its summary says what did. To accept a release, update its pin in tests/frameworks
# and run tests/frameworks/record.py.
name: Newest frameworks

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_INDEX: ${{ vars.TORCH_INDEX }} # optional: an index with CPU builds of torch
  OMP_NUM_THREADS: "1"
  PYTHON_LIVE: .venv-frameworks/bin/python

jobs:
  newest:
    name: ${{ matrix.framework }}
    strategy:
      fail-fast: false
      matrix:
        include: # --no-deps as in tests/frameworks/requirements-no-deps.txt
          - { framework: trl, install: trl }
          - { framework: torchrl, install: torchrl }
          - { framework: verl, install: --no-deps verl }
          - { framework: openrlhf, install: --no-deps openrlhf }
          - { framework: agilerl, install: --no-deps agilerl agilerl-arena }
          - { framework: liger, install: --no-deps liger-kernel }
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make .venv-frameworks/ready
      - id: upgrade
        run: $PYTHON_LIVE -m pip install --upgrade ${{ matrix.install }}
      - name: Let the trainer try a release that it would refuse
        if: matrix.framework == 'trl'
        run: |
          version=$($PYTHON_LIVE -c 'import trl; print(trl.__version__)')
          echo "_RELEASES.append('$version')" >> polgrad/integrations/_trl_settings.py
      - name: Report changes in defaults, results and deviations
        run: $PYTHON_LIVE tests/frameworks/record.py --check "$GITHUB_STEP_SUMMARY" ${{ matrix.framework }}
      - name: Run the live suite
        if: ${{ !cancelled() && steps.upgrade.outcome == 'success' }}
        run: >-
          $PYTHON_LIVE -m pytest tests/frameworks -k "${{ matrix.framework }} and not untested_release"
          --override-ini addopts=--import-mode=importlib
