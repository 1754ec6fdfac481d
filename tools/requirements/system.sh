# shellcheck shell=bash
# What the scripts need of the system, and the two ways to get it. They source this from the root
# of the checkout, which also puts any .conda in front of the system's programs.

use_conda_folder() {
  [ -d .conda/conda-meta ] || return 0
  export PATH=$PWD/.conda/bin:$PATH CMAKE_PREFIX_PATH=$PWD/.conda${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}
use_conda_folder

# usage: preprocesses CONDITION [HEADER]
preprocesses() {
  local folders=()
  [ ! -d .conda/include ] || folders=(-isystem .conda/include)
  printf '#include <%s>\n#if !(%s)\n#error\n#endif\n' "${2:-cstddef}" "$1" |
    "${CXX:-c++}" -std=c++20 "${folders[@]}" -E -x c++ - &>/dev/null
}

is_recent() { [ "$(printf '%s\n' "$1" "$2" | sort -V | head -1)" = "$2" ]; }

# Prints a line for each thing that a build lacks, with Debian's name for it.
lacking_to_build() {
  is_recent "$(cmake --version 2>/dev/null | awk 'NR == 1 {print $3}')" 3.25 || echo "CMake 3.25 or later (cmake)"
  command -v ninja >/dev/null || echo "Ninja (ninja-build)"
  python3 -c 'import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 10) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null ||
    echo "Python 3.10 or later, with venv and its headers (python3-venv, python3-dev)"
  if ! preprocesses '__GNUC__ >= 12 || __clang_major__ >= 16'; then
    echo "g++ 12 or later (g++), without which the headers of fmt, CLI11, toml++ and nlohmann-json cannot be checked"
    return
  fi
  preprocesses 'FMT_VERSION >= 90000' fmt/format.h || echo "the headers of fmt 9 or later (libfmt-dev)"
  preprocesses 'CLI11_VERSION_MAJOR == 2 && CLI11_VERSION_MINOR >= 1' CLI/CLI.hpp ||
    echo "the headers of CLI11 2.1 or later (libcli11-dev)"
  preprocesses 'TOML_LIB_MAJOR == 3 && TOML_LIB_MINOR >= 3' toml++/toml.h ||
    echo "the headers of toml++ 3.3 or later (libtomlplusplus-dev)"
  preprocesses 'NLOHMANN_JSON_VERSION_MINOR >= 11' nlohmann/json.hpp ||
    echo "the headers of nlohmann-json 3.11 or later (nlohmann-json3-dev)"
}

lacking_for_cuda() {
  [ -d "${MLIR_DIR:-$(llvm-config-22 --prefix 2>/dev/null)/lib/cmake/mlir}" ] ||
    echo "MLIR 22 (libmlir-22-dev, mlir-22-tools, llvm-22-dev)"
}

# Prints those of Debian's packages that are not installed.
lacking_packages() {
  local package
  for package; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || echo "$package"
  done
}

# Fails without apt or root. It asks for a password only from those whom sudo is likely to know.
install_with_apt() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive) missing
  mapfile -t missing < <(lacking_packages "$@")
  [ ${#missing[@]} -gt 0 ] && command -v apt-get >/dev/null || return 1
  if [ "$(id -u)" != 0 ]; then
    sudo -n true 2>/dev/null || { [ -t 0 ] && id -nG | grep -qwE 'sudo|admin|wheel'; } || return 1
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# A shell's own conda is a function, which a script cannot see, but these variables name its program.
find_conda() {
  local program
  for program in "${MAMBA_EXE:-}" micromamba mamba "${CONDA_EXE:-}" conda; do
    command -v "$program" && return
  done
}

# usage: install_with_conda FOLDER PACKAGE...
install_with_conda() {
  local verb=create log
  [ ! -d "$1/conda-meta" ] || verb=install
  log=$("$(find_conda)" $verb --yes --prefix "$PWD/$1" --override-channels --channel conda-forge "${@:2}" 2>&1) ||
    { echo "$log" >&2 && return 1; }
}
