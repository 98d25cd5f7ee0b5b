#!/usr/bin/env bash
# Runs go test through gotestsum, and then counts the skipped tests by their reason.
#
#   scripts/go-tests.sh GOTESTSUM [GO TEST ARGUMENTS]
set -uo pipefail
gotestsum=${1:?give the path of gotestsum}
shift
events=$(mktemp)
trap 'rm -f "$events"' EXIT

"$gotestsum" --format pkgname --format-hide-empty-pkg --hide-summary skipped --jsonfile "$events" -- -count=1 "$@"
status=$?

# The reason is the last thing that a test logs before it skips.
awk '
	!match($0, /"Package":"[^"]*","Test":"([^"\\]|\\.)*"/) { next }
	{ test = substr($0, RSTART, RLENGTH) }
	match($0, /"Output":" +[^ ]+\.go:[0-9]+: /) { text = substr($0, RSTART + RLENGTH); sub(/\\n".*/, "", text); reason[test] = text }
	/"Action":"skip"/ { count[reason[test]]++ }
	END { for (text in count) printf "SKIPPED [%d] %s\n", count[text], text }
' "$events" | sort -k3
exit $status
