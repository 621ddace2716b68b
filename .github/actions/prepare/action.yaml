name: Prepare
description: Makes room on a hosted runner, and creates .venv
runs:
  using: composite
  steps:
    - name: Make room for torch, which takes gigabytes in each environment and image
      if: runner.environment == 'github-hosted'
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache/CodeQL
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - shell: bash
      run: make setup
