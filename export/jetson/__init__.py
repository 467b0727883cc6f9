"""Deployment to NVIDIA Jetson boards.

`targets`, `licences`, `bundle_contents`, `inventory` and `remote` run on the workstation. `check` and `serve` run on
the board in a release's virtual environment, and `validation` runs in both places. The other modules form the
installer, which runs on the board's system Python and therefore must not import any third-party package.
"""
