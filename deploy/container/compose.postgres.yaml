# Two replicas on one PostgreSQL. They take ports 1933 and 1934, and either serves any request.
name: turnkeep-postgres
services:
  first: &replica
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      TURNKEEP_DATA: postgresql://turnkeep@postgres/turnkeep
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}  # outside the URL, it needs no escaping
      TURNKEEP_API_KEY: ${TURNKEEP_API_KEY:?set it to a long random key}
      TURNKEEP_MODEL:
      TURNKEEP_MODEL_URL:
      TURNKEEP_MODEL_KEY:
      TURNKEEP_MODEL_WINDOW:
      TURNKEEP_MODEL_OPTIONS:
      TURNKEEP_FALLBACK_MODEL:
      TURNKEEP_FALLBACK_MODEL_WINDOW:
      TURNKEEP_FALLBACK_MODEL_OPTIONS:
    ports: ["127.0.0.1:1933:1933"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s
  second:
    <<: *replica
    ports: ["127.0.0.1:1934:1933"]
  postgres:
    image: postgres:15-bookworm
    environment:
      POSTGRES_USER: turnkeep
      POSTGRES_DB: turnkeep
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
    healthcheck:  # over TCP, since the image's first start runs a passing server on its socket alone
      test: [CMD, pg_isready, --host=127.0.0.1, --username=turnkeep]
      interval: 2s
      retries: 30
    volumes: ["database:/var/lib/postgresql/data"]
    shm_size: 256m
    restart: unless-stopped
volumes:
  database:
