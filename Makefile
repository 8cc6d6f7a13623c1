# Each target installs what it needs through ci/setup. To add a step to `make test` or
# `make test-full`, give it a target and name that as a prerequisite.

CARGO ?= cargo

# Every file that starts as a shell script does.
SCRIPTS = $(shell find . \( -name .git -o -name target \) -prune -o -type f -exec \
	awk '/^.!.*[ \/](ba)?sh|shellcheck shell=/ { print FILENAME } { nextfile }' {} +)

# The jobs poll, so side by side they would only starve each other.
INTEGRATION = RUST_TEST_THREADS=1 $(CARGO) test --locked --no-fail-fast -p fabtests-integration

.PHONY: build demo lint test test-full test-unit test-device test-integration test-long test-tools
.NOTPARALLEL:

build:
	@ci/setup apt-build
	$(CARGO) build --locked --release

# Intel MPI's Sendrecv benchmark at 260 ranks, through rsmlx.
demo: build
	@ci/demo

# `sudo make install` has no Cargo on its PATH, and installs what was built before.
RSMLX_PROFILE ?= release
BUILD_IF_ABLE = ! command -v $(CARGO) >/dev/null || $(CARGO) build --locked --profile $(RSMLX_PROFILE)
.PHONY: install uninstall deb qualify

# PREFIX, LIBDIR and DESTDIR say where.
install:
	@$(BUILD_IF_ABLE)
	@packaging/install

uninstall:
	@packaging/install --remove

deb:
	@$(BUILD_IF_ABLE)
	@packaging/deb

# On real hardware, between this host and PEER. docs/hardware.md has the options.
qualify:
	@$(BUILD_IF_ABLE)
	@ci/qualify "$${PEER:?name the other host, as in make qualify PEER=node02}"

# All of CI.
test: test-tools lint test-unit test-integration

# That, and the tests that take minutes each.
test-full: test test-device test-long

lint:
	@ci/setup apt
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml --check
	$(CARGO) clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features --all-targets -- -D warnings
	shellcheck --external-sources $(SCRIPTS)

# Installing and link-time optimisation each leave a core idle, so they run side by side.
test-tools:
	@ci/setup apt
	$(CARGO) build --locked --release & \
		ci/setup impi intel-openmp mpich ompi ompi4 mvapich libfabric-2.6 fabtests lab && wait $$!

test-unit:
	@ci/setup apt
	$(CARGO) test --locked --no-fail-fast --workspace --exclude fabtests-integration

test-device:
	@ci/setup apt lab
	ci/lab-device-tests
	ci/lab-verbs-tests

test-integration: test-tools
	$(INTEGRATION)

test-long: test-tools
	$(CARGO) test --locked --no-fail-fast --workspace --exclude fabtests-integration --exclude verbs_device --exclude verbs_backend -- --ignored
	$(INTEGRATION) -- --ignored

# Runs each target of fuzz/ in turn. Coverage guides it on the stable toolchain; sanitizers do not.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
.PHONY: fuzz

fuzz:
	@ci/setup apt
	$(CARGO) fuzz --version >/dev/null 2>&1 || $(CARGO) install --locked cargo-fuzz
	set -e; for target in $(FUZZ_TARGETS); do \
		$(CARGO) fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=20; \
	done

# docs/performance.md has the method. ARGS=--help lists the options.
BENCH = $(CARGO) run --locked --quiet -p rsmlx-bench --
.PHONY: bench bench-scale bench-verbs

bench: build
	@ci/setup apt impi mpich ompi
	@$(BENCH) pair $(ARGS)

bench-scale: build
	@ci/setup apt impi ompi
	@$(BENCH) scale $(ARGS)

bench-verbs: build
	@ci/setup apt mpich lab
	@$(BENCH) verbs $(ARGS)
