#!/usr/bin/env bash
# Usage: scripts/integration.sh NAME [pytest arguments]
# Runs tests/integration/NAME in an environment of its own. That folder's requirements.txt names every package
# in it, so that no new release can change a result, and its install.sh does what a list cannot.
# The environment is kept outside the checkout, and is rebuilt when either file changes.
set -euo pipefail
cd "$(dirname "$0")/.."
name=$1
shift
folder=tests/integration/$name
environment=${RL_REWARDS_ENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/rl-rewards-envs}/$name
export PATH=$environment/bin:$PATH

recipe() { cat "$folder/requirements.txt" "$folder/install.sh"; }

if ! recipe | cmp -s - "$environment/installed.txt"; then
    rm -rf "$environment"
    if [ "$name" = gyms ]; then
        # NeMo Gym needs a later Python than the project's.
        conda=$(type -P micromamba mamba conda | head -n 1) || true
        "${conda:?Install micromamba, which supplies Python 3.13.}" create -y -q -p "$environment" \
            --override-channels -c conda-forge python=3.13.16 pip setuptools
    else
        "${PYTHON:-python3}" -m venv "$environment"
        # torch is not in the list, because what it needs depends on the build that this machine gets.
        pip install -q --constraint "$folder/requirements.txt" torch==2.13.0
    fi
    pip install -q --no-deps --no-build-isolation -r "$folder/requirements.txt"
    bash -euo pipefail "$folder/install.sh"
    recipe > "$environment/installed.txt"
fi
[ $# -gt 0 ] || set -- "$folder"
PYTHONPATH=$PWD exec "$environment/bin/python" -m pytest "$@"
