#!/bin/sh
# Builds a folder from `rebuild c` into a WebAssembly module with no imports, which load_policy.mjs runs.
set -eu
[ $# -ge 2 ] || { echo "Usage: $0 FOLDER OUTPUT.wasm [more flags for clang]" >&2; exit 2; }
folder=$1 output=$2
shift 2

# The module carries its header, from which JavaScript learns the arguments of policy_act.
# With the stack first in memory, an overflow stops the call and cannot overwrite the weights.
clang --target=wasm32-wasi -O2 -msimd128 -nostartfiles -fvisibility=default \
  -Wl,--no-entry,--export-dynamic,--strip-debug,--stack-first,-z,stack-size=1048576 \
  "$@" -o "$output" -x c - <<END
#include "$folder/policy.c"
__asm__(".section .custom_section.header,\"\",@\n.incbin \"$folder/policy.h\"");
size_t policy_size(void) { return sizeof(policy_t); }
END
