#!/usr/bin/env bash
# Installs kvrelay on a node, from the files that `ray up` has copied to ~/kvrelay. Arguments are further packages.
# PYTHON names the interpreter. TORCH_INDEX_URL names an index with another CUDA build of torch.
# VLLM is a version of vLLM to install too, in ~/kvrelay/vllm.
set -euo pipefail
cd ~/kvrelay

fail() {
  echo "$*" >&2
  exit 1
}

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' ||
  fail "kvrelay needs Python 3.11 or 3.12, and $python is not one. Put PYTHON=... before setup.sh in setup_commands."

# `ray up` deletes nothing, so dist has every wheel that it ever sent. The checkout's version says which is meant.
version='*'
if [[ -f pyproject.toml ]]; then
  version=$("$python" -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
fi
wheels=(dist/kvrelay-$version-*.whl)
[[ -f ${wheels[0]} ]] || fail "dist has no kvrelay-$version wheel. Build it with: pip wheel --no-deps -w dist ."
[[ ${#wheels[@]} == 1 ]] || fail "Cannot choose among ${wheels[*]}. Add to file_mounts: ~/kvrelay/pyproject.toml: pyproject.toml"

# NVIDIA's packages for two CUDA versions overwrite each other's files, so another build needs a new environment.
index=${TORCH_INDEX_URL:-}
if [[ ! -x venv/bin/pip || $(cat venv/torch-index 2>/dev/null) != "$index" ]]; then
  "$python" -m venv --clear venv
  (umask 077 && echo "$index" > venv/torch-index) # It may hold a password.
fi
[[ -z $index ]] || venv/bin/pip install -c constraints.txt --no-deps --index-url "$index" torch
venv/bin/pip install -c constraints.txt "${wheels[0]}[traces]" "$@"
venv/bin/pip install --no-deps --force-reinstall "${wheels[0]}" # It may be new code with the old version number.

if [[ -n ${VLLM:-} ]]; then
  # Its own environment, since it pins other versions than kvrelay. An upgrade in place could mix two CUDA versions.
  if [[ ! -x vllm/bin/pip || $(cat vllm/version 2>/dev/null) != "$VLLM" ]]; then
    "$python" -m venv --clear vllm
    echo "$VLLM" > vllm/version
  fi
  vllm/bin/pip install "vllm==$VLLM" nixl
fi

line='. ~/kvrelay/ray/node.env'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc
