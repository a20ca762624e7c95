name: CI

on:
  push: {branches: [main]}
  pull_request:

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

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker compose up --build --detach --wait --wait-timeout 600
      - name: Train experts
        run: docker compose exec -T coordinator levelfleet submit examples/maze-experts.yaml --wait
      - name: Read the workers from the Ray dashboard
        run: |
          token=$(docker compose exec -T coordinator levelfleet token)
          echo "Authorization: Bearer $token" \
            | curl --fail --silent --header @- http://127.0.0.1:8265/api/v0/actors \
            | grep LevelfleetLearner
      - name: Check that actor images carry no CUDA
        run: docker compose exec -T actor python -c 'import torch; assert torch.version.cuda is None'
      - if: failure()
        run: docker compose logs
      - if: always()
        run: docker compose down --volumes
