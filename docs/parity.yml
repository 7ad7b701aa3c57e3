# Copy this to .github/workflows/parity.yml, and set the four paths.
name: parity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  HEAD_FOLDER: build/head # the compiled folder that ships
  CHECKPOINT: model.pt
  ANNOTATIONS: data/instances_val.json
  FEATURES: data/val_features # a feature cache, or a .npy file

jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - name: Install
        run: | # requirements.txt names hcompile
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt
      - name: Verify
        run: >
          hcompile verify "$HEAD_FOLDER" --checkpoint "$CHECKPOINT"
          --annotations "$ANNOTATIONS" --features "$FEATURES" --max-drop 1% -o "$RUNNER_TEMP/parity"
      - name: Summarise
        if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/parity/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: parity
          path: ${{ runner.temp }}/parity
