# The one image of the job API and of Ray's head and workers. Build it from the repository's root.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PREFER_BINARY=1 PIP_ROOT_USER_ACTION=ignore
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /tmp/home --no-create-home trouper \
 && install -d -o trouper -g trouper /data /secrets/api /secrets/grafana /secrets/ray /secrets/redis

WORKDIR /opt/trouper
COPY constraints.txt ./
# cpu, cuda (PyPI's build), or the name of another of PyTorch's indexes.
ARG TORCH=cpu
# What torch needs comes from PyPI first, since those indexes may lack the pinned versions.
RUN if [ "$TORCH" = cuda ]; then index=; else index="--index-url https://download.pytorch.org/whl/$TORCH"; fi \
 && pip install --constraint constraints.txt filelock fsspec jinja2 networkx sympy typing-extensions \
 && pip install --constraint constraints.txt $index torch

# The dependencies, by way of an empty package, so that a change of code leaves this layer as it is.
COPY pyproject.toml ./
ARG EXTRAS=atari,games,mujoco,s3,video,wandb
RUN mkdir -p src/trouper && touch README.md src/trouper/__init__.py \
 && pip install --constraint constraints.txt hatchling ".[$EXTRAS]" \
 && pip uninstall --yes trouper

COPY deploy/envs/requirements.txt /opt/envs/
RUN pip install --constraint constraints.txt --requirement /opt/envs/requirements.txt

COPY src src
RUN pip install --no-deps --no-build-isolation .
COPY deploy/container container
COPY deploy/envs /opt/envs
RUN chmod -R a+rX /opt/envs container

# Numeric, so that Kubernetes can tell that it isn't root.
USER 10001:10001
WORKDIR /opt/envs
ENV HOME=/tmp/home PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" SDL_VIDEODRIVER=dummy
# GKE mounts NVIDIA's driver here, and leaves it off the library path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["trouper", "--help"]
