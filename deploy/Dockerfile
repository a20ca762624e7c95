# One image serves every role. Layers run from the least often changed to the most.
FROM debian:12.11-slim AS system

# With git, a job records the commit of its own code.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates git libgl1 libglib2.0-0 python3 python3-venv redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --user-group --create-home levelfleet \
    && install -d -o levelfleet -g levelfleet -m 700 /data /logs /metrics /secrets
ENV PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/levelfleet

# What `.[all]` needs, so that no other change to pyproject.toml installs it all again.
FROM system AS requirements
COPY pyproject.toml ./
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        extras = project["optional-dependencies"]; del extras["dev"]; \
        print(*sum(extras.values(), project["dependencies"]), sep="\n")' \
        | grep -v '^levelfleet' > requirements.txt

FROM system
# CUDA is a version that has pins in deploy/cuda. Without one, torch is for CPUs alone.
# TORCH_INDEX replaces PyTorch's index of that build. If it is empty, pip looks where it always does.
ARG CUDA=
ARG TORCH_INDEX
COPY constraints.txt ./
COPY deploy/cuda ./cuda
RUN build=cpu pins=constraints.txt \
    && if [ -n "$CUDA" ]; then build=cu$(echo "$CUDA" | tr -d .) pins=cuda/$CUDA.txt; fi \
    && if [ ! -f "$pins" ]; then \
        echo "CUDA must be one of:" $(basename -s .txt cuda/*) >&2 && exit 1; \
    fi \
    && index=${TORCH_INDEX-https://download.pytorch.org/whl/$build} \
    && pip install -c constraints.txt --no-deps ${index:+--index-url "$index"} torch \
    && pip install -c constraints.txt -c "$pins" torch

COPY procgen.txt ./
RUN pip install --no-deps -r procgen.txt

COPY --from=requirements /opt/levelfleet/requirements.txt ./
RUN pip install -c constraints.txt -r requirements.txt

COPY pyproject.toml README.md LICENSE ./
COPY services ./services
# Login shells, as KubeRay starts them, forget PATH.
RUN pip install --no-deps . && rm -rf build \
    && ln -s /opt/venv/bin/levelfleet /opt/venv/bin/ray /usr/local/bin/
COPY deploy/as-owner /usr/local/bin/

# Commands write their results in the working folder.
WORKDIR /home/levelfleet
COPY examples ./examples
USER 10001:10001
CMD ["levelfleet", "--help"]
