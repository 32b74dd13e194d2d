name: prepare
description: Makes a hosted runner fit for scripts/test.
inputs:
  python:
    description: The version of Python.
    required: true
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python }}
    - name: Allow the private mounts that the tests of full disks make
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      shell: bash
    - name: Take the torch without CUDA's libraries
      run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      shell: bash
