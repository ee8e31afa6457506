# Every target sets up .venv first. To use an environment of your own instead: make test PYTHON=python
PYTHON ?= .venv/bin/python
WORKERS ?= 2
ifeq ($(PYTHON),.venv/bin/python)
INSTALLED = .venv/installed
BASELINES = .venv/baselines
endif

.PHONY: demo test test-slow lint docs benchmarks gpu-report

demo: $(INSTALLED)
	$(PYTHON) -m fastvar.train --amp

# Each worker keeps torch's thread count, which some tests need. Spinning threads would starve the other worker.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder --benchmark-quiet

test-slow: $(INSTALLED)
	$(PYTHON) -m pytest -q --slow -m slow

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

docs: $(INSTALLED)
	$(PYTHON) -m docs.generate_reference
	$(PYTHON) -m benchmarks.update_docs

benchmarks: $(BASELINES)
	$(PYTHON) -m pytest benchmarks --benchmark-only -q $(OPTIONS)

gpu-report: $(INSTALLED)
	$(PYTHON) -m benchmarks.gpu_report $(OPTIONS)

# Without ensurepip, venv fails after it has created bin/python. So the target is pip, which comes last.
.venv/bin/pip:
	@python3 -m venv .venv || { \
	  echo "python3 -m venv failed. Install it (Debian, Ubuntu: apt install python3-venv), or use the current" \
	    "environment: python3 -m pip install -e '.[dev]' && make $(MAKECMDGOALS) PYTHON=python3" >&2; exit 1; }

.venv/installed: pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/*/*) | .venv/bin/pip
	$(PYTHON) -m pip install -e '.[dev]'
	touch $@

.venv/baselines: .venv/installed
	$(PYTHON) -m pip install -e '.[dev,baselines]'
	touch $@
