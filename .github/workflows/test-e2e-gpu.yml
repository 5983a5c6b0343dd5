# The end-to-end suite on a real GPU. docs/development/gpu-ci.md prepares the runner.
# A self-hosted runner executes whatever the chosen ref holds, so nothing but a person may start this.
name: test-e2e-gpu

on:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-e2e-gpu

jobs:
  e2e:
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 60
    env:
      CLUSTER: gpuwb-e2e-${{ github.run_id }}
      E2E_DEVICE: cuda
      E2E_IMAGE: gpuwb-node:e2e-${{ github.run_id }}
      E2E_REPORTS: ${{ github.workspace }}/reports/e2e
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - name: Install gpuwb
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --quiet --editable '.[cuda12]' pytest pytest-timeout
          echo "E2E_KUBECONFIG=$RUNNER_TEMP/kubeconfig" >>"$GITHUB_ENV"
      - name: Check the host
        run: .venv/bin/gpuwb doctor --kind
      - name: Test the kernels on the host's GPU
        run: .venv/bin/pytest tests/devices/test_real_gpu.py
      - name: Build the node image
        run: docker build --target cuda12 --tag "$E2E_IMAGE" .
      - name: Make a kind cluster with NVIDIA's device plugin v0.17.0
        run: |
          deploy/kind-gpu.sh "$CLUSTER" "$E2E_KUBECONFIG"
          kind load docker-image --name "$CLUSTER" "$E2E_IMAGE"
      - name: Run the end-to-end suite
        run: .venv/bin/pytest tests/e2e
      - name: Keep the cluster's logs
        if: failure()
        run: kind export logs --name "$CLUSTER" "$E2E_REPORTS/kind"
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: always()
        with:
          name: e2e-gpu
          path: reports/e2e
      - name: Tear down
        if: always()
        run: |
          kind delete cluster --name "$CLUSTER" --kubeconfig "$RUNNER_TEMP/kubeconfig"
          docker image rm --force "$E2E_IMAGE"
