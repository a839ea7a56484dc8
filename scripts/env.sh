# Sourced by the other scripts: builds .venv, installing uv first if need be, and activates it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PATH="$PATH:$root/.tools/bin"
if ! command -v uv >/dev/null; then
  # From outside the checkout, where .python-version cannot redirect python3.
  (cd / && python3 -m pip install --quiet --target "$root/.tools" uv)
fi
cd "$root"
[ -d .venv ] || echo "Building .venv (8 GB). This takes a few minutes, once." >&2
uv sync --quiet --all-extras
source .venv/bin/activate
# Importing the engines takes twice as long without cached bytecode.
unset PYTHONDONTWRITEBYTECODE
