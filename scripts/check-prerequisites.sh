#!/bin/sh
# Says how to install whatever `make` needs and this machine lacks. Usage: check-prerequisites.sh PYTHON
python=$1
status=0

# missing WHAT APT DNF PACMAN MACOS
missing() {
  if [ "$(uname)" = Darwin ]; then fix=$5
  elif command -v dnf >/dev/null; then fix="sudo dnf install -y $3"
  elif command -v pacman >/dev/null; then fix="sudo pacman -S --needed $4"
  else fix="sudo apt-get install -y $2"
  fi
  printf '%s is missing. Install it with:\n    %s\n' "$1" "$fix" >&2
  status=1
}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null; then
  missing "Python 3.14 or later" "python3.14 python3.14-venv" python3.14 python "brew install python@3.14"
  echo "If this system has no such package, use uv or pyenv. Then run: make PYTHON=python3.14" >&2
  exit 1
fi
version=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
"$python" -c 'import ensurepip' 2>/dev/null ||
  missing "Python's venv module" "$version-venv" python3-pip python-pip "brew reinstall python"
exit $status
