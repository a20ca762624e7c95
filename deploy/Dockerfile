# One image serves every role. Layers run from the least often changed to the most.
FROM debian:12.11-slim

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libgl1 libglib2.0-0 python3 python3-venv redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --user-group --create-home levelfleet \
    && install -d -o levelfleet -g levelfleet -m 700 /data /metrics /secrets
ENV PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/levelfleet

# This index has torch without CUDA. With none, pip takes the default build, which brings CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt ./
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; \
    fi \
    && pip install -c constraints.txt torch

COPY procgen.txt ./
RUN pip install --no-deps -r procgen.txt

# What `.[all]` needs, in a layer that outlasts changes to the source.
COPY pyproject.toml ./
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        extras = project["optional-dependencies"]; del extras["dev"]; \
        print(*sum(extras.values(), project["dependencies"]), sep="\n")' \
        | grep -v '^levelfleet' > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

COPY README.md LICENSE ./
COPY services ./services
# Login shells, as KubeRay starts them, forget PATH.
RUN pip install --no-deps . && rm -rf build \
    && ln -s /opt/venv/bin/levelfleet /opt/venv/bin/ray /usr/local/bin/
COPY examples ./examples

USER 10001:10001
CMD ["levelfleet", "--help"]
