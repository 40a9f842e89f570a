#!/usr/bin/env bash
# Builds, once, an environment for the XLA tests: torch_xla needs an older torch than the other tests use.
# The project itself is not installed, so `DIR/bin/python -m pytest` tests the checkout that it is run from.
set -euo pipefail

fail() {
    echo "make-xla-env.sh: $*" >&2
    exit 2
}

[[ $# -eq 1 && -n $1 && $1 != -* ]] || fail "usage: scripts/make-xla-env.sh DIR"
[[ $(uname -sm) == "Linux x86_64" ]] || fail "torch_xla is built for Linux x86_64 only, and this is $(uname -sm)."

folder=$(realpath --canonicalize-missing -- "$1")
pyproject=$(dirname -- "$(realpath -- "$0")")/../pyproject.toml
stamp=$folder/.accelerator-connector
recipe=$({ cat -- "$0"; sed -n '/^dependencies = \[/,/^\]/p' "$pyproject"; } | sha256sum)

if [[ -f $stamp && $(<"$stamp") == "$recipe" && -x $folder/bin/python ]]; then
    exit 0
fi
if [[ ! -f $stamp && -e $folder && -n $(ls -A -- "$folder") ]]; then
    fail "$folder exists and was not made by this script. Name a new or empty folder."
fi
command -v micromamba >/dev/null ||
    fail "micromamba is not on PATH. It fetches a CPU build of torch 2.9 from conda-forge." \
        "Install it: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"

echo "Building the XLA environment in $folder" >&2
# An empty stamp lets the next run finish a build that was cut short.
mkdir -p -- "$folder/conda-meta"
: >"$stamp"
micromamba install --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    python=3.11 'pytorch=2.9.1=cpu_generic*' pip numpy

dependencies=$("$folder/bin/python" -I -c '
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")
' "$pyproject")
"$folder/bin/python" -I -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    torch-xla==2.9.0 pytest pytest-mock pytest-timeout --requirement <(echo "$dependencies")

# Without these two, torch_xla may ask a cloud metadata address about its TPU.
PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 "$folder/bin/python" -I -c 'import torch_xla'
echo "$recipe" >"$stamp"
