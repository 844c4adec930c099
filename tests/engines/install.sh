#!/usr/bin/env bash
# Installs vLLM and SGLang for an x86-64 CPU, each in an environment of its own. See docs/engines.md.
# Usage: install.sh FOLDER [vllm] [sglang]. Needs Python 3.11, g++, make and libnuma's headers.
set -euo pipefail

VLLM=0.32.0
SGLANG=0.5.23
HERE=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
ROOT=$(cd "$1" && pwd)
shift

pip_install() { "$ENV/bin/python" -m pip install --quiet --no-compile "$@"; }
uv_install() { "$ENV/bin/uv" pip install --quiet --python "$ENV/bin/python" "$@"; }
site_packages() { "$ENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# The wheel has only CUDA kernels, so the CPU ones are compiled from the source release.
install_vllm() {
    if ! echo '#include <numa.h>' | g++ -E -x c++ - >/dev/null; then
        echo "vLLM's CPU kernels need g++ and libnuma's headers (Debian: apt-get install g++ libnuma-dev)." >&2
        exit 1
    fi
    pip_install torch==2.13.0 uv
    uv_install numpy setuptools-scm setuptools-rust wheel
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$VLLM "$ENV/bin/python" -m pip download --quiet --no-deps \
        --no-binary vllm --no-build-isolation --dest "$ENV" "vllm==$VLLM"
    mkdir "$ENV/source"
    tar --extract --file "$ENV/vllm-$VLLM.tar.gz" --directory "$ENV/source" --strip-components 1
    uv_install --constraint "$HERE/vllm.txt" --requirement "$ENV/source/requirements/common.txt" numba
    uv_install --no-deps "vllm==$VLLM"
    make --silent --jobs 2 --directory "$ENV/source/csrc/cpu" --file "$HERE/vllm.mk" \
        PYTHON="$ENV/bin/python" PACKAGES="$(site_packages)"
    for name in _C _C_AVX512; do # what it imports on processors that have more than AVX2
        ln --symbolic _C_AVX2.abi3.so "$(site_packages)/vllm/$name.abi3.so"
    done
    cat >>"$(site_packages)/vllm/utils/cpu_triton_utils.py" <<'PYTHON'


# Replaces the one above, whose arguments are not in the order in which it is called.
def _compute_slot_mapping_kernel_impl(_count, _limit, starts, positions, blocks, _stride, slots, block_size, *_):
    torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, blocks, slots, block_size)
PYTHON
    rm -r "$ENV/source" "$ENV/vllm-$VLLM.tar.gz"
}

# Its kernels have no CPU build. Llama-type models import them and then use PyTorch's.
install_sglang() {
    pip_install torch==2.14.1 torchvision==0.29.1 uv
    uv_install --no-deps "sglang==$SGLANG"
    "$ENV/bin/python" - >"$ENV/requirements.txt" <<'PYTHON'
from importlib.metadata import requires

UNUSED = "av cuda decord flash humming kernels modelscope nvidia nvshmem py-spy quack sgl tilelang timm tml tokenspeed torch"
for line in requires("sglang"):
    if "extra ==" not in line and not line.lower().startswith(tuple(UNUSED.split())):
        print(line)
PYTHON
    uv_install --constraint "$HERE/sglang.txt" --requirement "$ENV/requirements.txt"
    mkdir "$(site_packages)/sgl_kernel"
    cat >"$(site_packages)/sgl_kernel/__init__.py" <<'PYTHON'
def _absent(*arguments, **keywords):
    raise NotImplementedError("This environment has none of SGLang's compiled kernels.")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _absent
PYTHON
}

[ $# -gt 0 ] || set -- vllm sglang
for engine in "$@"; do
    ENV=$ROOT/$engine
    wanted=$(cat "$0" "$HERE/$engine".* | cksum)
    if [ "$(cat "$ENV/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing $engine in $ENV, which takes some minutes."
        "${PYTHON:-python3}" -m venv --clear "$ENV"
        "install_$engine"
        echo "$wanted" >"$ENV/installed"
    fi
done
