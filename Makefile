BIN := .venv/bin
INSTALLED := .venv/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test lint export site minkowski check-install

install: $(INSTALLED)

# Set PYTHON to the path of an interpreter that the script does not find.
$(INSTALLED): .python-version requirements.txt settings.ini
	sh scripts/create_venv.sh .venv "$(PYTHON)"
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

demo: $(INSTALLED)
	$(BIN)/vibus demo

# Notebooks and test files run side by side with one thread each, but the engines get them all.
ONE_THREAD := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1
test: $(INSTALLED)
	$(ONE_THREAD) TQDM_DISABLE=1 TRITON_INTERPRET=1 MPLBACKEND=agg \
		VIBUS_CACHE=$(CURDIR)/build/cache $(BIN)/python scripts/run_notebook_tests.py
	$(BIN)/pytest tests/test_engines.py
	$(ONE_THREAD) $(BIN)/pytest --ignore tests/test_engines.py --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Builds the wheel, and runs it from a clean environment outside the checkout.
check-install: $(INSTALLED)
	$(BIN)/python scripts/check_install.py

# Starting afresh also removes the module of a deleted notebook.
export: $(INSTALLED)
	rm -rf vibus
	$(BIN)/nbdev-export

# Without a Quarto on the PATH, micromamba installs one.
ifeq ($(shell command -v quarto),)
QUARTO := build/quarto/bin/quarto
WITH_QUARTO := micromamba run --prefix "$(CURDIR)/build/quarto"
endif

site: $(INSTALLED) $(QUARTO)
	$(WITH_QUARTO) $(BIN)/python scripts/build_site.py
	$(BIN)/python scripts/check_site.py _docs

build/quarto/bin/quarto:
	@command -v micromamba >/dev/null || { echo "make site needs quarto or micromamba"; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/quarto" \
		--override-channels --channel conda-forge quarto=1.9

minkowski: $(INSTALLED)
	$(BIN)/python scripts/install_minkowski.py
