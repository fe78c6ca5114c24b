"""Stand-ins for Apptainer and Pyxis. They isolate nothing, but as in a container the command finds no Slurm clients."""

import os
import shutil
import sys

_APPTAINER = """#!/bin/bash
[[ $1 == exec && $2 == --nv && $3 == --bind && -f $5 ]] || {{ echo "apptainer: bad arguments: $*" >&2; exit 255; }}
echo "$4" >{folder}/mounts
shift 5
PATH={inside} exec "$@"
"""
_SRUN_WITH_PYXIS = """#!/bin/bash
options=()
while [[ $1 == --* ]]; do
    case $1 in
        --container-image=*) image=${{1#*=}} ;;
        --container-mounts=*) echo "${{1#*=}}" >{folder}/mounts ;;
        --container-writable) writable=yes ;;
        --container-name=*) echo "pyxis would leave a named container on every node" >&2; exit 1 ;;
        *) options+=("$1") ;;
    esac
    shift
done
[[ -f $image ]] || {{ echo "pyxis: no image" >&2; exit 1; }}
[[ -n $writable ]] || {{ echo "enroot: the root is read-only, and there is no home" >&2; exit 1; }}
exec {srun} "${{options[@]}}" {env} PATH={inside} "$@"
"""


def install_runtime(folder, runtime):
    """Returns the image, and the PATH of a host that has this runtime. What it mounts is noted in `folder`/mounts."""
    host, inside = folder / "host", folder / "inside"
    names = {"folder": folder, "inside": inside, "srun": shutil.which("srun"), "env": shutil.which("env")}
    programs = {
        inside / "python3": f'#!/bin/bash\nexec {sys.executable} "$@"\n',
        host / "apptainer" if runtime == "apptainer" else host / "srun": (
            _APPTAINER if runtime == "apptainer" else _SRUN_WITH_PYXIS
        ).format(**names),
    }
    for path, text in programs.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
        path.chmod(0o755)
    (folder / "image").touch()
    return folder / "image", f"{host}:{os.environ['PATH']}"
