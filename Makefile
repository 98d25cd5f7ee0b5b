# make test        every routine test; needs Go, a C compiler and Python
# make test-long   the long tests; needs about an hour on 2 cores, 9 GB of memory and QEMU
# make lint        needs golangci-lint and ruff
# make generate    needs nvcc 12.4, since other versions write other PTX
# make api         rewrites the listings of the public API, in internal/verify/api
# make cross       compiles for every supported system, without cgo
#
# A test that needs root or a missing program skips, and the summary says why.

GOLANGCI_LINT ?= golangci-lint
RUFF ?= ruff
# The linter's cache remembers paths, which go stale if checkouts share it.
export GOLANGCI_LINT_CACHE ?= $(CURDIR)/.tools/lint-cache
# The tests break many groups on purpose, whose traces nobody reads.
export SHUNTER_TRACE ?= off

# The libfabric transport is built where its headers are.
FABRIC := $(shell $$(go env CC) $$(go env CGO_CPPFLAGS CGO_CFLAGS) -E -include rdma/fabric.h -x c /dev/null >/dev/null 2>&1 && echo fabric)
GENERATOR := internal/device/cpu/simd/_gen
SYSTEMS := linux/amd64 linux/arm64 darwin/arm64

# Unlike go test, gotestsum lists the skipped tests with their reasons.
GOTESTSUM_VERSION := v1.13.0
GOTESTSUM := .tools/gotestsum-$(GOTESTSUM_VERSION)/gotestsum
# Packages run one at a time, since the ranks of each can keep every core busy.
GO_TEST := $(GOTESTSUM) --format pkgname --format-hide-empty-pkg -- -count=1 -p=1 -timeout=30m

.PHONY: test test-race test-plain test-python test-long lint lint-go lint-python generate api cross
.NOTPARALLEL:

test: test-race test-plain test-python

test-race: $(GOTESTSUM)
	$(GO_TEST) -race -tags=$(FABRIC) ./...
	$(GO_TEST) -race -tags=portable ./internal/network/transport/poller ./internal/network/transport/tcp

# Calls into C allocate under the race detector, so their allocations are counted
# here. The detector also needs cgo, and a build without cgo calls C in another way.
test-plain: $(GOTESTSUM)
	CGO_ENABLED=0 $(GO_TEST) . ./internal/device/cuda/driver ./internal/network/transport/verbs
	CGO_ENABLED=0 $(GO_TEST) -run='TestCalls///allocations' ./internal/verify/conformance
	$(if $(FABRIC),$(GO_TEST) -tags=fabric -run=TestContractOnTCP ./internal/network/transport/fabric)

test-python:
	scripts/python-tests.sh test -rfEs

test-long: export SHUNTER_TEST_LONG = 1
test-long: export SHUNTER_TEST_TIER = long
test-long: $(GOTESTSUM)
	$(GO_TEST) -timeout=2h -run='TestCalls|TestOverflow' ./internal/verify/conformance
	$(GO_TEST) -timeout=2h ./internal/device/cpu/simd ./internal/command/report ./internal/verify/simulation ./internal/command/soak ./internal/verify/stalltest
	$(GO_TEST) -timeout=2h -tags=$(FABRIC) ./internal/command/doctor ./internal/verify/nettest ./internal/network/transport/choose ./internal/network/transport/fabric ./internal/network/transport/verbs

lint: lint-go lint-python

# The two sets of tags take in every file that builds on this system.
lint-go:
	@unformatted=$$(gofmt -l *.go cmd examples internal) && [ -z "$$unformatted" ] || { echo "run gofmt -w on:" $$unformatted; exit 1; }
	go mod tidy -diff
	go vet ./...
	go vet -tags=portable,$(FABRIC) ./...
	$(GOLANGCI_LINT) run ./...
	$(GOLANGCI_LINT) run --build-tags=portable,$(FABRIC) ./...
	cd $(GENERATOR) && go mod tidy -diff && go vet . && $(GOLANGCI_LINT) run .

lint-python:
	$(RUFF) check
	$(RUFF) format --check
	scripts/python-tests.sh types

# The kernels include the header that package layout writes, so that comes first.
generate:
	go generate ./internal/protocol/layout
	go generate ./internal/device/...

api: export SHUNTER_TEST_REWRITE = 1
api:
	go test -count=1 -run=Listing ./internal/verify/api ./cmd/shunter
	scripts/python-tests.sh test -q python/tests/test_api.py python/tests/test_manual.py::test_the_reference_is_as_generated

cross:
	for system in $(SYSTEMS); do CGO_ENABLED=0 GOOS=$${system%/*} GOARCH=$${system#*/} go build ./... || exit; done

$(GOTESTSUM):
	GOBIN="$(CURDIR)/$(@D)" go install gotest.tools/gotestsum@$(GOTESTSUM_VERSION)
