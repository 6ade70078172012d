#!/usr/bin/env bash
# Installs the committed sources as a wheel, as an sdist and from a git URL, and runs each outside
# the checkout. The argument is a Python that has torch, pip and build.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

install_and_run() {
  echo "== $1"
  "$python" -m pip install --quiet --no-deps --no-build-isolation --no-cache-dir --target "$1" "$2"
  PYTHONPATH=$1 "$python" -m flashnms
  PYTHONPATH=$1 "$python" -c "import flashnms; assert '/$1/' in flashnms.__file__"
}

# The wheel is built from the sdist. One GPU architecture shows that the CUDA sources are in it.
git clone --quiet "$checkout" source
TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0} "$python" -m build --no-isolation --outdir dist source \
  >build.log 2>&1 || { cat build.log; exit 1; }
install_and_run wheel dist/flashnms-*-cp310-abi3-*.whl
[ "${FLASHNMS_CUDA:-}" != 1 ] || test -f wheel/flashnms/libflashnms_cuda.so

export FLASHNMS_CUDA=0
install_and_run sdist dist/flashnms-*.tar.gz
install_and_run git "git+file://$checkout"
