#!/usr/bin/env bash
# Usage: scripts/install_programs.sh PREFIX    (`make test` runs it, with PREFIX-*/bin on the path)
# Installs the programs that the tests drive, where they are missing. It never asks for a password.
# One that cannot be installed is named. The tests then run, and those that need it fail.
set -uo pipefail
cd "$(dirname "$0")/.."
prefix=$1

has() { command -v "$@" > /dev/null; } # any of them
has_browser() { has chromium chromium-browser google-chrome; }
has_seccomp() { .venv/bin/python -c 'import pyseccomp' 2> /dev/null; }
lacks() { echo "Could not install $1, so its tests will fail. $2" >&2; }

from_apt() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo --non-interactive "${as_root[@]}")
    echo "Installing $* with apt"
    "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -y -qq "$@" > /dev/null
}

from_conda_forge() {
    local conda
    conda=$(type -P micromamba mamba conda | head -n 1)
    [[ $conda ]] && "$conda" create -y -q -p "$prefix-${1%%=*}" --override-channels -c conda-forge "$1"
}

missing=()
has_browser || missing+=(chromium)
has bwrap || missing+=(bubblewrap)
has_seccomp || missing+=(libseccomp2)
((${#missing[@]} == 0)) || from_apt "${missing[@]}"

# These need no root.
has_browser || .venv/bin/playwright install chromium || lacks Chromium "Install your system's package."
has bwrap || from_conda_forge bubblewrap || lacks bubblewrap "Install your system's package, or micromamba."
has llama-server || from_conda_forge 'llama.cpp=9222=cpu*' ||
    lacks llama.cpp "Put its llama-server on the path, or install micromamba."
has_seccomp || lacks libseccomp "Install your system's package."
