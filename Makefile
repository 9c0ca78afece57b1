PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test lint docs benchmark

demo: $(VENV)/.installed
	$(VENV)/bin/python -m vidjax.main --config configs/transrank.py

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python -m docs.generate_reference

benchmark: $(VENV)/.installed-peers
	$(VENV)/bin/python -m benchmarks $(if $(DATA),--data $(DATA))

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
