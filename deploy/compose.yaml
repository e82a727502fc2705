# In this directory:
#   (umask 077 && ./secrets > .env)
#   ANTHROPIC_API_KEY=... docker compose up --build
# The dashboard is then at http://127.0.0.1:7420 and the traces at http://127.0.0.1:6006. No port is open beyond
# loopback, and no password has a default.
name: turno

x-turno: &turno
  build: { context: .., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  # Longer than `drain` plus the longest timeout of a write.
  stop_grace_period: 75s
  cap_drop: [ALL]
  configs: [{ source: turno, target: /etc/turno/turno.toml }]
  depends_on:
    rabbitmq: { condition: service_healthy }
    redis: { condition: service_healthy }

x-passwords: &passwords
  DISPATCHER_PASSWORD: ${DISPATCHER_PASSWORD:?run ./secrets > .env}
  WORKER_PASSWORD: ${WORKER_PASSWORD:?run ./secrets > .env}
  OPS_PASSWORD: ${OPS_PASSWORD:?run ./secrets > .env}

services:
  dispatcher:
    <<: *turno
    command: [dispatcher]
    environment:
      AMQP_URL: amqp://dispatcher:${DISPATCHER_PASSWORD}@rabbitmq/%2f
      REDIS_URL: redis://dispatcher:${DISPATCHER_PASSWORD}@redis
      ADMIN_TOKEN: ${ADMIN_TOKEN:?run ./secrets > .env}
      METRICS_TOKEN: ${METRICS_TOKEN:?run ./secrets > .env}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://phoenix:6006
    secrets: [audit-key]
    volumes: ["dispatcher:/var/lib/turno"]
    ports: ["127.0.0.1:7420:7420"]

  worker:
    <<: *turno
    command: [worker]
    deploy: { replicas: 2 }
    environment:
      AMQP_URL: amqp://worker:${WORKER_PASSWORD}@rabbitmq/%2f
      REDIS_URL: redis://worker:${WORKER_PASSWORD}@redis
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:?set ANTHROPIC_API_KEY}

  rabbitmq:
    image: rabbitmq:4.2
    # Its data directory is named after the host.
    hostname: rabbitmq
    restart: unless-stopped
    environment: *passwords
    entrypoint: [sh, -c, "sh /rabbitmq-users > /tmp/users.json && exec docker-entrypoint.sh rabbitmq-server"]
    configs:
      - rabbitmq-users
      - { source: rabbitmq, target: /etc/rabbitmq/conf.d/20-turno.conf }
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    ports: ["127.0.0.1:5672:5672"]
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/5672"]
      interval: 3s
      retries: 40

  redis:
    image: redis:8
    restart: unless-stopped
    environment: *passwords
    entrypoint:
      - sh
      - -c
      - >-
        sh /redis-users > /tmp/users.acl && exec docker-entrypoint.sh redis-server --aclfile /tmp/users.acl
        --appendonly yes --appendfsync always --maxmemory-policy noeviction --save ''
    configs: [redis-users]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$WORKER_PASSWORD" redis-cli --user worker ping | grep -q PONG']
      interval: 3s
      retries: 40

  phoenix:
    image: arizephoenix/phoenix:latest
    restart: unless-stopped
    environment:
      PHOENIX_WORKING_DIR: /data
      PHOENIX_TELEMETRY_ENABLED: "false"
    volumes: ["phoenix:/data"]
    ports: ["127.0.0.1:6006:6006"]

configs:
  turno: { file: turno.toml }
  redis-users: { file: redis-users }
  rabbitmq-users: { file: rabbitmq-users }
  rabbitmq: { content: "load_definitions = /tmp/users.json\n" }

secrets:
  audit-key: { environment: AUDIT_KEY }

volumes:
  dispatcher:
  phoenix:
  rabbitmq:
  redis:
