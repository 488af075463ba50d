name: turnkeep
services:
  turnkeep:
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    image: turnkeep:0.2.0
    environment:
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
    volumes: ["data:/data"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s
volumes:
  data:
