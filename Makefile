BIN := .venv/bin

# Tests start hundreds of processes, which should not each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

IMAGE := levelfleet:test
VIEWERS := chromium chromium-driver xvfb xdotool prometheus

.PHONY: demo image test test-deploy test-gpu test-slow lint stubs reference pins

demo: .venv/installed
	@scripts/install-system.sh
	$(BIN)/python examples/demo.py

# With DEPLOY=1, the quick tests of tests/deploy run too. They need root, and no Docker engine.
test: .venv/installed-dev
	@scripts/install-system.sh git strace $(VIEWERS) $(if $(DEPLOY),bubblewrap iproute2)
	scripts/test.sh $(if $(DEPLOY),scripts/test-namespaces.sh)

# BUILD_FLAGS go to `docker build`.
image:
	docker build $(BUILD_FLAGS) --platform linux/amd64 --file deploy/Dockerfile --tag $(IMAGE) .

# Compose on a real engine. With BUILT=1, it takes IMAGE as it is.
test-deploy: .venv/installed-dev $(if $(BUILT),,image)
	@scripts/install-system.sh git prometheus
	TEST_IMAGE=$(IMAGE) $(BIN)/pytest tests/compose

test-gpu: .venv/installed-dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		f"test-gpu needs a GPU, but torch {torch.__version__} finds no CUDA device here")'
	$(BIN)/pytest -m gpu
	$(BIN)/levelfleet benchmark

test-slow: .venv/installed-dev
	@scripts/install-system.sh bubblewrap iproute2
	$(BIN)/pytest -m slow
	scripts/test-namespaces.sh -m slow tests/deploy

# These two run real daemons, as root and in a network with no route out.
ISOLATED = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env) unshare --net --mount \
	env PATH="$(CURDIR)/.venv/kubernetes/bin:$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider
.PHONY: test-kubernetes test-slurm

test-kubernetes: .venv/installed-dev .venv/kubernetes
	@scripts/install-system.sh bubblewrap iproute2 openssl
	$(ISOLATED) tests/kubernetes

test-slurm: .venv/installed-dev
	@scripts/install-system.sh iproute2 strace munge slurmctld slurmd slurm-client
	$(ISOLATED) tests/slurm

.venv/kubernetes: | .venv/installed-dev
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge \
		etcd kubernetes-client kubernetes-server

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/python scripts/generate_reference.py --check

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py

reference: .venv/installed-dev
	$(BIN)/python scripts/generate_reference.py

# It needs a .venv, but does not bring it up to date, which the old pins may not allow.
pins:
	$(BIN)/pip install --quiet uv
	PATH=$(CURDIR)/$(BIN):$$PATH python scripts/generate_pins.py $(if $(UPGRADE),--upgrade-package $(UPGRADE))

.venv/installed: pyproject.toml constraints.txt procgen.txt
	scripts/install-python.sh '.[all]'
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt procgen.txt examples/plugin/pyproject.toml
	scripts/install-python.sh '.[all,dev]'
	$(BIN)/pip install --quiet --no-deps --editable examples/plugin
	touch $@ .venv/installed
