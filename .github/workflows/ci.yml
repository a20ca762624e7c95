name: CI

on:
  push: {branches: [main]}
  pull_request:
  schedule: [{cron: "0 3 * * 1"}]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Fetch KubeRay's schema
        env: {GH_TOKEN: "${{ github.token }}"}
        run: |
          gh api -H 'Accept: application/vnd.github.raw' \
            'repos/ray-project/kuberay/contents/ray-operator/config/crd/bases/ray.io_rayclusters.yaml?ref=v1.5.1' \
            > "$RUNNER_TEMP/crd.yaml"
          echo "KUBERAY_CRD=$RUNNER_TEMP/crd.yaml" >> "$GITHUB_ENV"
      - run: .ci/run
      - run: make test-slow

  # Too long for every change, so it runs on request and once a week.
  compose:
    if: github.event_name == 'workflow_dispatch' || github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make test-deploy
      - name: Check that the image carries no CUDA
        run: docker run --rm levelfleet:test python -c 'import torch; assert torch.version.cuda is None'
