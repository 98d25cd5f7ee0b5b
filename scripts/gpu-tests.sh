#!/usr/bin/env bash
# Runs the GPU tests on a machine that has an NVIDIA driver but no Go.
#
#   scripts/gpu-tests.sh build DIR     where Go is: puts the programs and this script in DIR
#   DIR/gpu-tests.sh run DIR           where the GPU is: runs the routine suite
#   DIR/gpu-tests.sh run DIR faults    runs the suite of faults and recovery
#   DIR/gpu-tests.sh run DIR PART...   runs the named parts of either
#
# A run ends within 8 minutes.
# Each part's output goes to a file in LOGS (DIR/logs). A part that fails does not
# stop the later ones. All ranks share the machine, and talk over loopback.
set -euo pipefail

fail() {
	echo "gpu-tests.sh: $*" >&2
	exit 2
}

build() {
	local compiler flags=(-trimpath '-ldflags=-s -w')
	cd "$(dirname "$0")/.."
	read -ra compiler <<<"$(go env CC CGO_CPPFLAGS CGO_CFLAGS | xargs)"
	if "${compiler[@]}" -E -include rdma/fabric.h -x c /dev/null >/dev/null 2>&1; then
		flags+=(-tags=fabric)
	else
		echo "building without libfabric, whose headers were not found"
	fi
	go test "${flags[@]}" -c -o "$dir/" . ./internal/{command/bench,device/cuda/driver,engine,verify/conformance,verify/stalltest}
	go build "${flags[@]}" -o "$dir/" ./cmd/shunter
	cp scripts/gpu-tests.sh "$dir/"
	du -sh "$dir"
}

# part NAME SECONDS COMMAND... runs a command for at most that long, or for what is left.
part() {
	local name=$1 limit=$2 start=$SECONDS status=0 result=ok log=$logs/$1.log
	shift 2
	[[ " $wanted " = *" $suite "* || " $wanted " = *" $name "* ]] || return 0
	ran+=("$suite" "$name")
	limit=$((limit < budget - SECONDS ? limit : budget - SECONDS))
	if ((limit <= 0)); then
		printf '%-10s FAILED: no time was left\n' "$name"
		failed=1
		return
	fi
	# At SIGQUIT a Go program prints where it was.
	timeout --signal=QUIT --kill-after=5 $limit "$@" >"$log" 2>&1 || status=$?
	case $status in
	0) if grep -q 'no tests to run' "$log"; then status=1 result="FAILED: no test has that name"; fi ;;
	124 | 137) result="FAILED: killed, with a limit of $limit s" ;;
	*) result="FAILED: exit status $status" ;;
	esac
	printf '%-10s %3d s  %s\n' "$name" $((SECONDS - start)) "$result"
	grep -e '--- SKIP' "$log" || true
	if [ $status != 0 ]; then
		failed=1
		grep -vE '^ *(=== |--- PASS)' "$log" | head -n 30 | cut -c -300 || true
	fi
}

run() {
	local budget=470 failed=0 ran=() suite=routine logs name gpu='/^(hopper|ampere)$'
	[ -x "$dir/conformance.test" ] || fail "$dir has no tests; fill it with: scripts/gpu-tests.sh build DIR"
	[ -e /dev/nvidiactl ] || fail "this machine has no NVIDIA GPU; make test runs these tests on the emulator"
	logs=$(realpath -m "${LOGS:-$dir/logs}")
	mkdir -p "$logs"
	cd "$dir"
	export SHUNTER_TEST_TIER=${SHUNTER_TEST_TIER:-full}
	# The first part also has the driver compile the PTX, which it then caches.
	part bulk 60 ./shunter bench --device cuda --iters 5
	part decode 30 ./shunter bench --device cuda --mode decode --dtype fp8 --iters 5
	part doctor 15 ./shunter doctor
	# The comparison with cuda.h needs a toolkit and no GPU.
	part driver 40 ./driver.test -test.v -test.skip=TestABIMatchesTheHeader
	part paths 20 ./engine.test -test.v -test.run='TestEachPathIsProbedOnOneGPU|TestGPUDirectIsKept|TestNoRelayRunsAfterItsCallHasFailed'
	part host 40 env SHUNTER_PEER_PATH=host ./shunter bench --device cuda --tokens 1024 --heap 256MB --iters 5
	part calls 240 ./conformance.test -test.v -test.run="TestCalls$gpu"
	part heaps 30 ./conformance.test -test.v -test.run="TestHeaps$gpu"
	part failures 60 ./conformance.test -test.v -test.run="TestFailures$gpu"
	part waits 45 ./conformance.test -test.v -test.run="TestWaits$gpu"
	part recorder 20 ./conformance.test -test.v -test.run="TestRecorder$gpu"
	part placement 20 ./conformance.test -test.v -test.run="TestAGraphFollowsASwappedTable$gpu"
	part graphs 150 ./conformance.test -test.v -test.run="TestGraphs$gpu"
	part api 90 ./shunter.test -test.v -test.run='^Test'
	part tables 30 ./bench.test -test.v -test.run='TestATableIsComparedWithTheDefault/^cuda'

	suite=faults
	part recovery 90 ./conformance.test -test.v -test.run="TestRecovery$gpu"
	part shrinking 90 ./conformance.test -test.v -test.run="TestShrinking$gpu"
	part stalls 30 ./stalltest.test -test.v -test.run=TestOnTheGPU
	# These two freeze and kill processes in the middle of a round.
	part kills 60 env SHUNTER_TEST_TIER=long ./stalltest.test -test.v -test.run=TestFaultsOfProcessesOnOneGPU
	part soak 60 ./shunter soak --device cuda --processes --nodes 2 --ranks-per-node 2 --rounds 24 --fault freeze,kill,reorder
	part overlap 40 env SHUNTER_OVERLAP=always ./shunter soak --device cuda --ranks-per-node 4 --rounds 40
	part streams 40 env SHUNTER_OVERLAP=always ./shunter soak --device cuda --nodes 2 --ranks-per-node 2 --rounds 40 --fault reorder
	part collect 120 ./shunter doctor --collect "$logs/doctor.json"
	for name in $wanted; do
		[[ " ${ran[*]} " = *" $name "* ]] || fail "there is no part $name"
	done
	return $failed
}

[[ $# = 2 && $1 = build || $# -ge 2 && $1 = run ]] || fail "usage: gpu-tests.sh build DIR, or gpu-tests.sh run DIR [PART...]"
[ "$1" = run ] || mkdir -p "$2"
[ -d "$2" ] || fail "$2 is not a folder"
dir=$(cd "$2" && pwd) wanted=${*:3}
: "${wanted:=routine}"
"$1"
