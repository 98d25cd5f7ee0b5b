# make test        the quick tier, which takes every API and code path once; needs Go, gcc, g++ and Python
# make test-full   the full tier and the race detector; also needs root, QEMU, Open MPI and Slurm
# make test-long   the long tier; also needs 9 GB of memory
# make lint        needs golangci-lint and ruff
# make generate    needs nvcc 12.4, since other versions write other PTX
# make api         rewrites the listings of the public API, in internal/verify/api
# make cross       compiles for every supported system, without cgo
#
# A test skips if it is of a later tier, or needs root or a missing program.
# The summary counts the skips by their reason.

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

GOTESTSUM_VERSION := v1.13.0
GOTESTSUM := .tools/gotestsum-$(GOTESTSUM_VERSION)/gotestsum
# Many tests wait for a deadline, so several packages run at once even on 2 cores.
GO_TEST := scripts/go-tests.sh $(GOTESTSUM) -p=4 -timeout=30m
# These packages start no goroutines, so the race detector would only slow their tests.
SEQUENTIAL := /protocol/|/simd$$|/inputfile$$|/place$$|/verify/(api|reference|simulation)$$
# These run whole groups or commands, so the race detector takes them only in the long tier.
WHOLE := /cmd/shunter$$|/command/|/verify/

.PHONY: test test-full test-long test-go test-race test-no-cgo test-python lint lint-go lint-python generate api cross
.NOTPARALLEL:

test: test-go test-python

test-full:
	SHUNTER_TEST_TIER=full $(MAKE) test
	SHUNTER_TEST_TIER=quick $(MAKE) test-race test-no-cgo

# This leaves out the packages, and the Python tests, that do no more than in the full tier.
test-long: export SHUNTER_TEST_TIER = long
test-long: $(GOTESTSUM)
	$(GO_TEST) -p=2 -timeout=2h -tags=$(FABRIC) $$(grep -rlE 'testenv\.(Long|ByTier)' --include='*_test.go' *.go cmd internal | sed 's|^|./|; s|/[^/]*$$||' | sort -u)
	SHUNTER_TEST_TIER=quick $(GO_TEST) -p=2 -race -tags=$(FABRIC) $$(go list ./... | grep -E '$(WHOLE)' | grep -vE '$(SEQUENTIAL)')
	scripts/python-tests.sh test -rfEs -m tier

test-go: $(GOTESTSUM)
	$(GO_TEST) -tags=$(FABRIC) ./...
	$(GO_TEST) -tags=portable ./internal/network/transport/poller ./internal/network/transport/tcp

test-race: $(GOTESTSUM)
	$(GO_TEST) -p=2 -race -tags=$(FABRIC) $$(go list ./... | grep -vE '$(SEQUENTIAL)|$(WHOLE)')
	$(GO_TEST) -race -tags=portable ./internal/network/transport/poller ./internal/network/transport/tcp

# A build without cgo calls C in another way.
test-no-cgo: $(GOTESTSUM)
	CGO_ENABLED=0 $(GO_TEST) . ./internal/device/cuda/driver ./internal/network/transport/verbs
	CGO_ENABLED=0 $(GO_TEST) -run='TestCalls///allocations' ./internal/verify/conformance

test-python:
	scripts/python-tests.sh test -rfEs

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
	go generate ./cmd/libshunter

api: export SHUNTER_TEST_REWRITE = 1
api:
	go test -count=1 -run=Listing ./internal/verify/api ./cmd/shunter
	scripts/python-tests.sh test -q python/tests/test_api.py python/tests/test_manual.py::test_the_reference_is_as_generated

cross:
	for system in $(SYSTEMS); do CGO_ENABLED=0 GOOS=$${system%/*} GOARCH=$${system#*/} go build ./... || exit; done

$(GOTESTSUM):
	GOBIN="$(CURDIR)/$(@D)" go install gotest.tools/gotestsum@$(GOTESTSUM_VERSION)
