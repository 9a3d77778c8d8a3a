#!/usr/bin/env bash
# Installs conda-forge's aarch64 Python twice into DIRECTORY, each with a launcher that runs it under qemu-user:
#
#     DIRECTORY/python         Python 3.15 with tvmconv's dependencies
#     DIRECTORY/python-litert  Python 3.14 with LiteRT, which has no build for 3.15
#
# Requires micromamba, and Debian's qemu-user and libc6-arm64-cross.
#
#     benchmarks/arm/make_root.sh DIRECTORY
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
root=$(realpath -m "${1:?usage: make_root.sh DIRECTORY}")
host_python=${PYTHON:-python3}

# Usage: create_environment LAUNCHER PYTHON_VERSION REQUIREMENT...
create_environment() {
    local launcher=$root/$1 version=$2 prefix=$root/environments/$1
    shift 2
    micromamba create --yes --quiet --no-pyc --root-prefix "$root/micromamba" --prefix "$prefix" \
        --platform linux-aarch64 --override-channels --channel conda-forge "python=$version" libstdcxx
    "$host_python" -m pip install --quiet --disable-pip-version-check --upgrade --no-compile --only-binary :all: \
        --target "$prefix/site" --python-version "$version" --platform manylinux_2_28_aarch64 \
        --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 "$@"
    # With argv[0] set to the launcher, Python starts its child processes through the launcher too.
    cat >"$launcher" <<EOF
#!/usr/bin/env bash
export PYTHONHOME=${prefix@Q} PYTHONPATH=${prefix@Q}/site:${project@Q}
exec qemu-aarch64 -L ${root@Q} -cpu "\${QEMU_CPU:-cortex-a72}" -0 ${launcher@Q} ${prefix@Q}/bin/python$version "\$@"
EOF
    chmod +x "$launcher"
}

mkdir -p "$root/proc"
ln --symbolic --force --no-dereference /usr/aarch64-linux-gnu/lib "$root/lib"

# XNNPACK selects its kernels from this file, and qemu would expose the host's. The values are a Cortex-A72's.
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$cpu" Features "fp asimd evtstrm crc32 cpuid" "CPU implementer" 0x41 \
        "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd08 "CPU revision" 3
    echo
done >"$root/proc/cpuinfo"

"$host_python" - "$project/pyproject.toml" >"$root/requirements.txt" <<'EOF'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")
EOF
create_environment python 3.15 --requirement "$root/requirements.txt" psutil cloudpickle tornado
create_environment python-litert 3.14 ai-edge-litert
