#!/usr/bin/env bash
# Times dispatch plus combine on the CPU, with Shunter over TCP and with Open
# MPI's MPI_Alltoallv, on two nodes that are network namespaces of this machine.
# Both use shared memory within a node. They run in turn, so that other load
# falls on both alike, and both check their results.
#
#   sudo bench/mpi/compare.sh [REPEATS]
#
# TOKENS (4096), HIDDEN (7168), TOPK (8), EXPERTS (256), RANKS_PER_NODE (2) and
# ITERS (7) set the shape. SHUNTER names a binary to use instead of building one.
#
# It needs root, Go, and Debian's openmpi-bin libopenmpi-dev iproute2 jq.
set -euo pipefail

repeats=${1:-3}
: "${TOKENS:=4096}" "${HIDDEN:=7168}" "${TOPK:=8}" "${EXPERTS:=256}" "${RANKS_PER_NODE:=2}" "${ITERS:=7}"
ranks=$((2 * RANKS_PER_NODE))
subnet=10.215.0
here=$(cd "$(dirname "$0")" && pwd)
PATH=$PATH:/usr/sbin:/sbin

fail() {
	echo "compare.sh: $*" >&2
	exit 1
}

[[ $repeats =~ ^[1-9][0-9]*$ ]] || fail "the number of repeats is '$repeats', not a whole number above 0"
[ "$(id -u)" = 0 ] || fail "making network namespaces takes root"
for program in mpicc mpirun ip nsenter unshare jq; do
	command -v $program >/dev/null || fail "$program is missing; see the top of $0"
done

work=$(mktemp -d)
holders=()
# Ending the jobs also ends the namespaces, which have no names.
trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$work"' EXIT

mpicc -O3 -march=native -Wall -Wextra -o "$work/alltoallv" "$here/alltoallv.c"
if [ -z "${SHUNTER:-}" ]; then
	SHUNTER=$work/shunter
	go build -C "$here/../.." -o "$SHUNTER" ./cmd/shunter
fi

# Each node has its own host name, by which Open MPI knows who shares memory.
for node in 0 1; do
	mkfifo "$work/ready$node"
	unshare --net --uts sh -c "hostname node$node; echo >'$work/ready$node'; exec sleep infinity" &
	holders+=($!)
	read -r -t 30 <>"$work/ready$node" || fail "cannot make a network namespace"
done
ip link add eth0 netns "${holders[0]}" type veth peer name eth0 netns "${holders[1]}"
# Shunter turns BBR off on its sockets, so the route gives Open MPI CUBIC too.
for node in 0 1; do
	nsenter --net --target "${holders[node]}" ip -batch - <<-LINKS
		address add $subnet.$((node + 1))/24 dev eth0 noprefixroute
		link set eth0 up
		link set lo up
		route add $subnet.0/24 dev eth0 congctl cubic
	LINKS
done
sleep 1 # The kernel takes up to a second to notice the carrier.

# mpirun starts the second node's daemon through this, in the place of ssh.
cat >"$work/enter" <<ENTER
#!/bin/sh
shift
exec nsenter --net --uts --target ${holders[1]} sh -c "\$*"
ENTER
chmod +x "$work/enter"

run_mpi() {
	nsenter --net --uts --target "${holders[0]}" mpirun --allow-run-as-root --timeout 900 \
		-np $ranks --host "$subnet.1:$RANKS_PER_NODE,$subnet.2:$RANKS_PER_NODE" --bind-to none \
		--mca plm_rsh_agent "$work/enter" --mca mpi_yield_when_idle 1 \
		--mca pml ob1 --mca btl self,vader,tcp --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 \
		"$work/alltoallv" "$TOKENS" "$HIDDEN" "$TOPK" "$EXPERTS" "$ITERS" </dev/null >"$work/mpi.json"
	jq -e ".ranks_per_node == $RANKS_PER_NODE" "$work/mpi.json" >/dev/null || fail "Open MPI did not see two nodes"
}

run_shunter() {
	local rank pids=() secret
	secret=$(head -c 24 /dev/urandom | base64)
	for ((rank = 0; rank < ranks; rank++)); do
		RANK=$rank WORLD_SIZE=$ranks SHUNTER_ADDR=$subnet.1:29517 SHUNTER_SECRET=$secret \
			nsenter --net --target "${holders[rank / RANKS_PER_NODE]}" "$SHUNTER" bench --json \
			--device cpu --transport tcp --tokens "$TOKENS" --hidden "$HIDDEN" --topk "$TOPK" --experts "$EXPERTS" \
			--iters "$ITERS" >"$work/shunter$rank.json" 2>"$work/shunter$rank.log" &
		pids+=($!)
	done
	for rank in "${!pids[@]}"; do
		wait "${pids[rank]}" || fail "rank $rank of shunter bench failed: $(cat "$work/shunter$rank.log")"
	done
}

echo "2 nodes of $RANKS_PER_NODE ranks, $TOKENS tokens, hidden $HIDDEN, top-$TOPK of $EXPERTS, BF16; medians of $ITERS calls"
for ((repeat = 0; repeat < repeats; repeat++)); do
	run_mpi
	run_shunter
	jq -rs 'def ms: .median_us / 100 | round / 10;
		def show: "\(.dispatch | ms) + \(.combine | ms) ms";
		def total: .dispatch.median_us + .combine.median_us;
		if all(.verified) then . else error("a result was wrong") end |
		"Open MPI \(.[0] | show), Shunter \(.[1] | show): speed-up \((.[0] | total) / (.[1] | total) * 100 | round / 100)"' \
		"$work/mpi.json" "$work/shunter0.json" | tee -a "$work/lines"
done
awk '{ print $NF }' "$work/lines" | sort -g |
	awk '{ x[NR] = $1 } END { printf "median speed-up %.2f\n", (x[int((NR + 1) / 2)] + x[int(NR / 2) + 1]) / 2 }'
