#!/usr/bin/env bash
# Installs kvrelay on a node, from the files that `ray up` has copied to ~/kvrelay. Arguments are further packages.
set -euo pipefail
cd ~/kvrelay

wheels=(dist/kvrelay-*.whl)
if [[ ${#wheels[@]} != 1 || ! -f ${wheels[0]} ]]; then
  echo "$PWD/dist must hold exactly one kvrelay wheel. Build it with: pip wheel --no-deps -w dist ." >&2
  exit 1
fi

[[ -x venv/bin/pip ]] || "${PYTHON:-python3}" -m venv venv
venv/bin/pip install -c constraints.txt "${wheels[0]}" "$@"
venv/bin/pip install --no-deps --force-reinstall "${wheels[0]}" # It may be new code with the old version number.

line='. ~/kvrelay/ray/node.env'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc
