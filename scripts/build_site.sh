#!/usr/bin/env bash
# Usage: scripts/build_site.sh [FOLDER]
# Builds the manual into FOLDER/build/site. The default folder is the repository. A broken link is an error.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cd "${1:-$root}"

rm -rf build/pages
mkdir -p build/pages
cp -rL "$root"/{README.md,CHANGELOG.md,CONTRIBUTING.md,docs,configs,recipes} build/pages
mkdocs build --config-file - < "$root/mkdocs.yml"
echo "Open $PWD/build/site/index.html"
