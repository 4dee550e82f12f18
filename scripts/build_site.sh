#!/usr/bin/env bash
# Usage: scripts/build_site.sh [FOLDER]
# Builds the manual into FOLDER/build/site. The default folder is the repository. A broken link is an error.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cd "${1:-$root}"

rm -rf build/pages
mkdir -p build/pages
cp -rL "$root"/{README.md,CHANGELOG.md,CONTRIBUTING.md,docs,configs,recipes} build/pages
NO_MKDOCS_2_WARNING=1 mkdocs build --config-file - < "$root/mkdocs.yml"
echo "To read and search it, run: python3 -m http.server --bind 127.0.0.1 --directory $PWD/build/site"
