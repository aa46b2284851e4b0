# One image for every node, so that versions match. From the project's root:
#   docker build -f cluster/deploy/Dockerfile -t quintain .
FROM python:3.14-slim
# KubeRay's health checks call wget, and Triton compiles C on a GPU.
RUN apt-get update && apt-get install -y --no-install-recommends wget gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir '/src[all]' 'ray[default]' \
    && useradd --create-home quintain \
    && install -d -o quintain /artifacts /mlflow
USER quintain
WORKDIR /home/quintain
# Idle workers stay, since a new one spends seconds importing torch.
ENV RAY_kill_idle_workers_interval_ms=0
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=true
