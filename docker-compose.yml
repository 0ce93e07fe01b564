# docker compose up                          a workspace on 127.0.0.1:8000, with a synthetic sample as its catalog `demo`
# DATA=birds.npz docker compose up           the same, with a catalog `birds.npz` trained on ./data/birds.npz
# docker compose --profile cluster up        also two replicas on PostgreSQL and Ray, on ports 8001 and 8002
# docker compose exec service cat /secrets/api-key

x-environment: &environment
  DATA: ${DATA:-}
  ATTRIBUTES: ${ATTRIBUTES:-}

x-zerobit: &zerobit
  build: .
  init: true
  environment: *environment
  volumes:
    - state:/state
    - secrets:/secrets
    - ${DATA_DIR:-./data}:/data:ro

x-no-probe: &no-probe
  healthcheck:
    disable: true

x-ray-environment: &ray-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN_PATH: /secrets/ray-token

x-ray: &ray
  <<: *zerobit
  profiles: [cluster]
  environment: *ray-environment
  shm_size: 1gb
  restart: unless-stopped

x-replica: &replica
  <<: *ray
  command: replica
  stop_grace_period: 1m
  environment:
    <<: [*environment, *ray-environment]
    ZEROBIT_DATABASE_URL: postgresql://zerobit@database/zerobit
    ZEROBIT_RAY_ADDRESS: ray-head:6379
    ZEROBIT_SHARDS: 2
  depends_on:
    trainer: {condition: service_completed_successfully}
    database: {condition: service_healthy}
    ray-worker: {condition: service_started}

services:
  trainer:
    <<: [*zerobit, *no-probe]
    command: trainer

  service:
    <<: *zerobit
    command: service
    environment:
      <<: *environment
      ZEROBIT_NAMED_KEYS: ${NAMED_KEYS:-}  # a path in the container, such as /data/keys.toml
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    stop_grace_period: 1m
    depends_on:
      trainer: {condition: service_completed_successfully}

  secrets:
    <<: [*zerobit, *no-probe]
    profiles: [cluster]
    command: secrets

  database:
    image: postgres:18
    profiles: [cluster]
    restart: unless-stopped
    environment:
      POSTGRES_USER: zerobit
      POSTGRES_PASSWORD_FILE: /secrets/database-password
    volumes:
      - database-18:/var/lib/postgresql  # named by major version, as data directories are not portable between them
      - secrets:/secrets:ro
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, zerobit]
      interval: 2s
      retries: 30
    depends_on:
      secrets: {condition: service_completed_successfully}

  ray-head:
    <<: *ray
    command: ray --head --port 6379 --include-dashboard false
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('ray-head', 6379))"]
      interval: 2s
      retries: 60
    depends_on:
      secrets: {condition: service_completed_successfully}

  ray-worker:
    <<: [*ray, *no-probe]
    command: ray --address ray-head:6379
    depends_on:
      ray-head: {condition: service_healthy}

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]

volumes:
  state:
  secrets:
  database-18:
