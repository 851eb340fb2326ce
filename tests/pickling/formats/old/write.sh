#!/bin/sh
# Write the samples in data/ again, each in a throw-away environment. It needs micromamba.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# samples LIBRARIES 'CONDA PACKAGES' [PYPI PACKAGES...]
samples() {
    libraries=$1 conda=$2
    shift 2
    # shellcheck disable=SC2086
    micromamba create -q -y -p "$work/env" --override-channels -c conda-forge pip $conda
    [ $# -eq 0 ] || "$work/env/bin/python" -m pip install -q --only-binary :all: "$@"
    for library in $libraries; do
        "$work/env/bin/python" -B -W ignore "$here/write.py" "$library" "${OUT:-$here/data}"
    done
    rm -rf "$work/env"
}

samples 'numpy joblib' python=2.7 numpy==1.11.3 joblib==0.9.4
samples 'numpy joblib' python=3.6 numpy==1.13.3 joblib==0.9.4
samples 'numpy pandas' python=3.7 numpy==1.16.6 pandas==1.0.5
samples 'numpy pandas' python=3.8 numpy==1.19.5 pandas==1.1.5
samples pandas python=3.9 numpy==1.23.5 pandas==1.3.5
samples pandas python=3.9 numpy==1.23.5 pandas==1.5.3
samples pandas python=3.9 numpy==1.24.4 pandas==2.0.3
samples 'numpy pandas' python=3.11 numpy==1.26.4 pandas==2.2.3
samples torch 'python=3.7 pytorch-cpu=1.1.0'
samples torch 'python=3.9 pytorch=1.9.0=cpu* numpy<1.24'
samples torch 'python=3.9 pytorch=1.12.1=cpu* numpy<1.24'
