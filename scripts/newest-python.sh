#!/usr/bin/env bash
# Prints the path of the newest Python release that can be had: conda-forge's, else one that uv
# downloads, else the newest on this machine.
set -euo pipefail
home="$(cd "$(dirname "$0")/.." && pwd)/.venv-newest"
if command -v micromamba >/dev/null; then
  [ -x "$home/bin/python" ] ||
    micromamba create --quiet --yes --prefix "$home" --channel conda-forge python >&2
  echo "$home/bin/python"
else
  export UV_PYTHON_INSTALL_DIR=$home
  uv python install --quiet --no-bin 3 >&2 ||
    echo "No Python could be downloaded, so this takes one that is installed." >&2
  newest=$(uv python list --only-installed cpython | awk 'NR == 1 { print $1 }')
  uv python find --system --no-project "$newest"
fi
