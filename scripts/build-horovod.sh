#!/usr/bin/env bash
# Builds Horovod, with gloo and for PyTorch alone, against the torch that PYTHON has, and installs it there.
# The wheel is kept in CACHE_DIR, so only the first run for a torch and a Python compiles. That needs cmake and g++.
#
#   HOROVOD_QUICK_BUILD=1   compile without optimisation: quicker to build, slower to run
#   HOROVOD_*               Horovod's own build switches, such as HOROVOD_GPU_OPERATIONS=NCCL or HOROVOD_WITH_MPI=1
#   CXX, MAX_JOBS           the compiler, and how many files it works on at once (2)
set -euo pipefail

version=0.28.1

refuse() {
    echo "build-horovod.sh: $1" >&2
    exit 2
}

[[ $# -ge 1 && $# -le 2 && $1 != -* ]] || refuse "usage: build-horovod.sh PYTHON [CACHE_DIR]"
python=$(command -v "$1") || refuse "there is no Python at '$1'."
cache=${2:-${XDG_CACHE_HOME:-$HOME/.cache}/accelerator-connector}
pip=("$python" -m pip --quiet --disable-pip-version-check)

case ${HOROVOD_QUICK_BUILD:-0} in
    0) kind=optimised flags=-g0 ;;
    1) kind=quick flags="-O0 -g0" ;;
    *) refuse "HOROVOD_QUICK_BUILD='$HOROVOD_QUICK_BUILD' is neither 0 nor 1." ;;
esac

built_for=$("$python" -c '
import platform, sys, torch
print(f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{sys.platform}-{platform.machine()}")
') || refuse "'$1' cannot import torch. Install torch first: Horovod is built against it."

# A build with other switches is another wheel.
switches=$(env | grep -E '^HOROVOD_(WITH|GPU|CPU_OPERATIONS|CUDA|NCCL|ROCM|BUILD|MPICXX|ALLOW)' | sort || true)
[[ -z $switches ]] || kind+=-$(cksum <<<"$switches" | cut -d ' ' -f 1)
folder=$cache/horovod-$version-$built_for-$kind

"${pip[@]}" install cffi cloudpickle packaging psutil pyyaml setuptools wheel

wheels=("$folder"/horovod-*.whl)
if [[ ! -f ${wheels[0]} ]]; then
    PATH=$(cd "$(dirname "$python")" && pwd):$PATH
    compiler=$(command -v "${CXX:-g++}") || refuse "there is no compiler '${CXX:-g++}'. Install g++, or set CXX."
    command -v cmake >/dev/null || refuse "there is no cmake. Install it: $1 -m pip install 'cmake<4'"
    mkdir -p "$cache"
    work=$(cd "$(mktemp -d "$cache/building-XXXXXX")" && pwd)
    trap 'rm -rf "$work"' EXIT

    # torch's headers need C++20. Only the sources that include them get it: with the others, gloo does not link.
    cat >"$work/cxx" <<EOF
#!/usr/bin/env bash
case "\${!#}" in */horovod/torch/*.cc) standard=-std=c++20 ;; *) standard= ;; esac
exec $(printf %q "$compiler") "\$@" $flags \$standard
EOF
    chmod +x "$work/cxx"

    echo "Building Horovod $version for $built_for ($kind). This takes some minutes." >&2
    [[ -n ${HOROVOD_WITH_MPI:-} ]] || export HOROVOD_WITHOUT_MPI=1
    # pip's own cache would hand back a wheel that was built for another torch. CMake 4 refuses gloo's old files.
    CXX=$work/cxx MAKEFLAGS=-j${MAX_JOBS:-2} CMAKE_POLICY_VERSION_MINIMUM=3.5 \
        HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
        "${pip[@]}" wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir "$work" "horovod==$version"
    # A rename, so that an interrupted build leaves no half of a wheel in the cache.
    mkdir -p "$folder"
    mv "$work"/horovod-*.whl "$folder"
    wheels=("$folder"/horovod-*.whl)
fi

"${pip[@]}" install --no-deps --force-reinstall "${wheels[0]}"
"$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built()' ||
    refuse "the wheel in $folder does not work with this torch. Delete that folder and run this again."
echo "Installed ${wheels[0]}"
