# `make demo` and `make test` each do all their own set-up, in .venv and build.
PYTHON ?= python3
# The release that the tests are known to pass with. Any supported one may be named.
TORCH ?= torch==2.13.0
# Further releases under which activations are tested. Each takes over 4 GB of disk.
OTHER_TORCHES ?=
OTHER_PYTHONS := $(OTHER_TORCHES:%=build/torch-%/bin/python)
BIN := $(CURDIR)/.venv/bin
# This compiles no module, which would take minutes. Each is compiled and cached on first import.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# A trial keeps nothing that it compiles, so what jobs import is imported once beforehand.
WARM_UP := import autotune.runtime.probe.rank, torch._dynamo, torch.distributed.run; \
	from transformers import GPTNeoXModel, Trainer
unexport PYTHONDONTWRITEBYTECODE
SOURCES := pyproject.toml $(shell find autotune allocator search_spaces -type f \
	-not -path '*/__pycache__/*' -not -path 'allocator/tests/*')
CXX_FILES := $(shell find allocator benchmarks -name '*.[ch]pp' -o -name '*.h')
JOBS := $(shell nproc)

.PHONY: demo test test-when-idle test-python test-native test-addresses test-threads lint speed clean

demo: .venv/installed
	$(BIN)/autotune search jobs/neox-1.4b/job.yaml

test:
	$(MAKE) -j 4 .venv/tools build/doctest $(OTHER_PYTHONS)
	$(MAKE) -j 2 test-python test-when-idle

# Python's tests often wait for other processes, and these use the cores meanwhile.
test-when-idle:
	nice -n 19 $(MAKE) lint test-native

# The tests run against the installed wheel, not the source folder. Many of them wait for other
# processes, so three workers are quicker than two even on two cores. Idle threads of the numeric
# libraries would spin.
test-python: .venv/installed .venv/tools $(OTHER_PYTHONS)
	PATH="$(BIN):$$PATH" AUTOTUNE_TEST_PYTHONS="$(abspath $(OTHER_PYTHONS))" \
		OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		pytest -n 3 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

build/torch-%/bin/python: | .venv/created
	$(BIN)/uv venv -q --python $(BIN)/python build/torch-$*
	echo triton >build/torch-$*/unused.txt
	$(BIN)/uv pip install -q --python $@ --excludes build/torch-$*/unused.txt torch==$* \
		|| { rm -r build/torch-$*; exit 1; }

test-native: test-addresses test-threads

test-addresses: .venv/created build/doctest
	$(call cmake_build,address,-DAUTOTUNE_TESTS=ON -DAUTOTUNE_SANITIZE=address$(comma)undefined,allocator_tests)
	build/address/allocator_tests

test-threads: .venv/created build/doctest
	$(call cmake_build,thread,-DAUTOTUNE_TESTS=ON -DAUTOTUNE_SANITIZE=thread,allocator_tests)
	setarch -R build/thread/allocator_tests --test-case='threads*'

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

speed: .venv/created
	$(call cmake_build,speed,-DAUTOTUNE_BENCHMARKS=ON,allocation_speed)
	@for trace in jobs/*/trace.csv.xz; do printf '%s: ' $$trace; \
		xzcat $$trace | build/speed/allocation_speed; done

clean:
	rm -rf .venv build

comma := ,
cmake_build = PATH="$(BIN):$$PATH"; cmake -S allocator -B build/$(1) -G Ninja --log-level=WARNING \
	-DAUTOTUNE_WERROR=ON -DCMAKE_PREFIX_PATH=$(CURDIR)/build/doctest/usr $(2) \
	&& cmake --build build/$(1) -j $(JOBS) --target $(3) -- --quiet

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile uv build cmake ninja '$(TORCH)'
	touch $@

# `build` makes the sdist, and then the wheel from the sdist.
.venv/installed: .venv/created $(SOURCES)
	rm -rf build/dist
	$(BIN)/pyproject-build --installer uv --outdir build/dist >.venv/build.log || { cat .venv/build.log; exit 1; }
	$(INSTALL) --force-reinstall --no-deps build/dist/*.whl
	$(INSTALL) "$$(ls build/dist/*.whl)[jobs]"
	$(BIN)/python -P -c '$(WARM_UP)'
	touch $@

# The tests start hundreds of processes, which spend a quarter of their imports collecting garbage.
.venv/tools: pyproject.toml | .venv/installed
	$(INSTALL) "$$(ls build/dist/*.whl)[dev]"
	echo 'import gc; gc.set_threshold(100000)' >"$$(echo .venv/lib/*/site-packages)/rarer-collections.pth"
	touch $@

# Uses the system's doctest, or else unpacks Debian's package here, which needs no root.
APT := -o Dir::State::Lists=$(CURDIR)/build/apt -o Dir::Cache=$(CURDIR)/build/apt -qq
build/doctest:
	mkdir -p build/apt/partial
	test -e /usr/include/doctest/doctest.h || (cd build/apt && apt-get $(APT) update \
		&& apt-get $(APT) download doctest-dev && dpkg -x doctest-dev*.deb ../doctest) \
		|| { echo "Install doctest, the C++ test framework, and try again."; exit 1; }
	mkdir -p $@
