# PostgreSQL, MLflow and a Ray cluster on one machine. There are no default secrets; make them first:
#   printf 'POSTGRES_PASSWORD=%s\nRAY_AUTH_TOKEN=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 32) > .env
#   docker compose up --build --detach --scale worker=2
#   docker compose run --rm --volume "$PWD:/campaigns:ro" client submit /campaigns/mine.yaml
name: quintain

x-node: &node
  image: quintain
  restart: unless-stopped
  init: true
  shm_size: 4gb
  volumes: ["artifacts:/artifacts"]
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Set RAY_AUTH_TOKEN in .env}

x-client: &client
  <<: *node
  entrypoint: [quintain]
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Set RAY_AUTH_TOKEN in .env}
    QUINTAIN_RAY_ADDRESS: head:6379
    QUINTAIN_DB_URL: postgresql://quintain:${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}@postgres/quintain
    QUINTAIN_ARTIFACTS: /artifacts
    MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: quintain
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    configs: [{source: mlflow-database, target: /docker-entrypoint-initdb.d/mlflow.sql}]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, quintain]
      interval: 2s
      retries: 30

  # MLflow has no log-in of its own here, so it is published on loopback only.
  mlflow:
    image: quintain
    build: {context: ../.., dockerfile: cluster/deploy/Dockerfile}
    restart: unless-stopped
    command: mlflow server --host 0.0.0.0 --artifacts-destination /mlflow --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://quintain:${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}@postgres/mlflow
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/mlflow"]
    depends_on: {postgres: {condition: service_healthy}}

  # A process joins Ray through a node on its own machine, so the head starts the supervisor itself.
  head:
    <<: *client
    entrypoint: [bash, -ec]
    command:
      - |
        ray start --head --port 6379 --num-cpus 0 --include-dashboard false --disable-usage-stats
        quintain cluster up
        while sleep 30; do ray health-check; done
    depends_on: {postgres: {condition: service_healthy}, mlflow: {condition: service_started}}

  worker:
    <<: *node
    command: ray start --address head:6379 --block
    depends_on: [head]
    # For GPUs: deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

  client:
    <<: *client
    restart: "no"
    profiles: [client]

configs:
  mlflow-database:
    content: CREATE DATABASE mlflow;

volumes: {postgres: {}, mlflow: {}, artifacts: {}}
