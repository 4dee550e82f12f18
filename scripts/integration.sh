#!/usr/bin/env bash
# Usage: scripts/integration.sh NAME [pytest arguments]
# Runs tests/integration/NAME in an environment of its own, which that folder's install.sh fills.
# The environment is kept outside the checkout and is rebuilt when install.sh changes.
set -euo pipefail
cd "$(dirname "$0")/.."
name=$1
shift
installer=tests/integration/$name/install.sh
environment=${RL_REWARDS_ENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/rl-rewards-envs}/$name
export PATH=$environment/bin:$PATH

if ! cmp -s "$installer" "$environment/installed.sh"; then
    rm -rf "$environment"
    "${PYTHON:-python3}" -m venv "$environment"
    bash -euo pipefail "$installer"
    cp "$installer" "$environment/installed.sh"
fi
# The package comes from the checkout, and its base dependencies from pyproject.toml.
sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml |
    pip install -q --disable-pip-version-check -r /dev/stdin
[ $# -gt 0 ] || set -- "tests/integration/$name"
PYTHONPATH=$PWD exec "$environment/bin/python" -m pytest "$@"
