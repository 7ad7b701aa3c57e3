# Copy this to .github/workflows/parity.yml, and set the five paths.
name: parity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  HCOMPILE_SOURCE: third_party/hcompile # a copy or a submodule of hcompile, which is not on PyPI
  HEAD_FOLDER: build/head # the compiled folder that ships
  CHECKPOINT: model.pt
  ANNOTATIONS: data/instances_val.json
  FEATURES: data/val_features # a feature cache, or a .npy file

jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: ${{ env.HCOMPILE_SOURCE }}/pyproject.toml
      - name: Install
        run: | # the first line spares the download of torch's GPU libraries
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "./$HCOMPILE_SOURCE"
      - name: Verify
        run: >
          hcompile verify "$HEAD_FOLDER" --checkpoint "$CHECKPOINT"
          --annotations "$ANNOTATIONS" --features "$FEATURES" --max-drop 1% -o "$RUNNER_TEMP/parity"
      - name: Summarise
        if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/parity/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: parity
          path: ${{ runner.temp }}/parity
