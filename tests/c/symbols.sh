#!/bin/sh
# The library exports the header's functions and nothing else, and needs no Python and no driver.
set -eu
exported=$(nm --dynamic --defined-only --format=posix "$1" | cut -d' ' -f1 | sort)
declared=$(grep '^[a-z].*[ *]cudakern_[a-z0-9_]*(' "$2" | grep -o 'cudakern_[a-z0-9_]*(' |
  tr -d '(' | sort)
if [ "$exported" != "$declared" ]; then
  printf 'exported:\n%s\ndeclared:\n%s\n' "$exported" "$declared"
  exit 1
fi
needed=$(readelf --dynamic "$1" | grep NEEDED)
! echo "$needed" | grep -iE 'python|torch|libcuda'
