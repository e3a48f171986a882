PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOWEST := .venv-lowest
# The releases of Triton, besides the installed one, that `make test-long` runs the kernel tests under.
TRITONS ?= 3.6.0
SMOKE := tests/cli/test_help.py tests/engine/media tests/cli/test_landmarks.py \
	tests/cli/test_run.py::test_results_mirror_the_inputs_and_a_bad_file_stops_no_other \
	tests/service/test_cluster.py::TestTwoServers::test_they_share_their_workers_and_so_their_sequences \
	$(patsubst %,tests/service/test_%.py,access bucket files forms grpc http_protocol infer models protocol slow_clients)

.PHONY: setup run test test-long test-image test-lowest test-platforms test-tritons lint demo docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: setup
	$(BIN)/litesplit serve $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-long: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m long $(ARGS)
	$(MAKE) test-tritons

test-tritons: setup $(TRITONS:%=.tritons/%/.installed)
	for version in $(TRITONS); do \
		PYTHONPATH=$(CURDIR)/.tritons/$$version $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "" \
			tests/emulated_card tests/engine/kernels $(ARGS) || exit; \
	done

.tritons/%/.installed: | setup
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton==$*
	touch $@

test-image: setup
	$(BIN)/pytest tests/image/check_dockerfile.py $(ARGS)

test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	{ echo "# The lowest versions that have passed. make test-lowest writes this."; $(PYTHON) -m tools.floors; } > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/pins.txt --editable ".[heic,grpc,ray]" \
		flask flask-cors httpx hypothesis "moto[s3]" pytest pytest-xdist soundfile "tritonclient[http]"
	$(LOWEST)/bin/pytest $(SMOKE) $(ARGS)
	cp $(LOWEST)/pins.txt constraints-lowest.txt

test-platforms: setup
	$(BIN)/python -m tools.platforms

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/python -m examples.demo

docs: setup
	$(BIN)/python -m tools.generate_docs
