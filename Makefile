# Each target installs what it needs through ci/setup. To add a step to `make test` or
# `make test-full`, give it a target and name that in TEST_STEPS or FULL_STEPS.

CARGO ?= cargo

# Under `make test`, a step or a test that needs what this machine lacks is left out, and named
# at the end. In CI, and in a target that is made alone, it fails.
STEP = ci/leave-out step
RUNNER = --config 'target."cfg(unix)".runner = ["ci/leave-out", "tests"]'

# The jobs poll, so side by side they would only starve each other.
INTEGRATION = RUST_TEST_THREADS=1 $(CARGO) test $(RUNNER) --locked --no-fail-fast -p fabtests-integration

.PHONY: build demo lint test test-full test-unit test-device test-integration test-long test-soak test-miri test-arm test-tools
.NOTPARALLEL:

build:
	$(CARGO) build --locked --release

# Intel MPI's Sendrecv benchmark at 260 ranks, through rsmlx.
demo: build
	@ci/setup apt-build
	@ci/demo

# `sudo make install` has no Cargo on its PATH, and installs what was built before.
RSMLX_PROFILE ?= release
BUILD_IF_ABLE = ! command -v $(CARGO) >/dev/null || $(CARGO) build --locked --profile $(RSMLX_PROFILE)
.PHONY: install uninstall deb dist rpm qualify

# PREFIX, LIBDIR and DESTDIR say where.
install:
	@$(BUILD_IF_ABLE)
	@packaging/install

uninstall:
	@packaging/install --remove

deb:
	@$(BUILD_IF_ABLE)
	@packaging/deb

# For glibc 2.28 and later. ARCH=x86_64 or ARCH=aarch64 makes one tarball, and ARCH=source the third.
dist:
	@packaging/dist $(or $(ARCH),x86_64 aarch64 source)

# For glibc 2.28 and later, on x86_64 unless ARCH is aarch64. ARCH=host takes this host's own build.
rpm:
	@$(if $(filter host,$(ARCH)),$(BUILD_IF_ABLE))
	@packaging/rpm $(or $(ARCH),x86_64)

# On real hardware, between this host and PEER. docs/hardware.md has the options.
qualify:
	@$(BUILD_IF_ABLE)
	@ci/qualify "$${PEER:?name the other host, as in make qualify PEER=node02}"

# All of CI.
TEST_STEPS = test-tools lint test-unit test-device test-integration
test:
	@ci/leave-out allow $(MAKE) --no-print-directory $(TEST_STEPS)

# That, and the tests that take minutes each. It takes hours, so it goes on after a step has failed.
FULL_STEPS = $(TEST_STEPS) test-soak test-miri test-arm test-long
test-full:
	@ci/leave-out allow $(MAKE) --no-print-directory --keep-going $(FULL_STEPS)

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml --check
	$(CARGO) clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features --all-targets -- -D warnings
	$(STEP) ci/shellcheck
	$(STEP) ci/python-lint

# Installing and link-time optimisation each leave a core idle, so they run side by side.
TOOLS = impi intel-openmp mpich ompi ompi4 mvapich libfabric-1.15 libfabric-2.6 lmod fabtests lab
test-tools:
	@$(STEP) ci/setup apt
	$(CARGO) build --locked --release & \
		for tool in $(TOOLS); do $(STEP) ci/setup $$tool || exit; done; wait $$!

test-unit:
	@$(STEP) ci/setup apt
	$(CARGO) test --locked --no-fail-fast --workspace --exclude fabtests-integration

test-device:
	$(STEP) ci/standin-device-tests
	$(STEP) ci/lab-device-tests
	$(STEP) ci/lab-verbs-tests

test-miri:
	$(STEP) ci/miri

test-arm:
	$(STEP) ci/arm-tests

test-integration: test-tools
	$(INTEGRATION)

# The clock ends these three, however fast they run, so they run side by side.
SOAKS = a_long_soak_on_shared_memory a_long_soak_on_lossy_soft_roce a_rank_that_computes_for_2_minutes
test-soak: test-tools
	printf '%s\n' $(SOAKS) | xargs -P 0 -n 1 env $(INTEGRATION) -q --test faults --test lab_faults --test lab_mpi -- --ignored

test-long: test-tools
	$(CARGO) test --locked --no-fail-fast --workspace --exclude fabtests-integration --exclude verbs_device --exclude verbs_backend -- --ignored
	$(INTEGRATION) -- --ignored $(addprefix --skip ,$(SOAKS))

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
.PHONY: bench bench-applications bench-away bench-connections bench-many bench-portable bench-scale bench-verbs

bench: build
	@ci/setup apt impi mpich ompi
	@$(BENCH) pair $(ARGS)
	@$(if $(ARGS),,$(BENCH) many)
	@$(if $(ARGS),,$(BENCH) away)

bench-many: build
	@ci/setup apt impi mpich ompi
	@$(BENCH) many $(ARGS)

# Leaves a folder that can be copied to another machine, and runs it here.
bench-portable: build
	@bench/portable target/bench/portable
	@target/bench/portable/fabric_many $(ARGS)

bench-applications: build
	@ci/setup apt ompi4 lammps hpcc
	@$(BENCH) applications $(ARGS)

bench-away: build
	@ci/setup apt impi ompi
	@$(BENCH) away $(ARGS)

bench-connections: build
	@ci/setup apt impi
	@$(BENCH) connections $(ARGS)

bench-scale: build
	@ci/setup apt impi mpich ompi
	@$(BENCH) scale $(ARGS)

bench-verbs: build
	@ci/setup apt mpich lab
	@$(BENCH) verbs $(ARGS)
