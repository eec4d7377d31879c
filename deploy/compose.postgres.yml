# Adds PostgreSQL to any file of `baton compose`. It has not yet run under Docker.
#   docker compose -f docker-compose.yml -f deploy/compose.postgres.yml up
services:
  gateway:
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      BATON_DATABASE: postgresql://baton@postgres:5432/baton?passfile=/secrets/pgpass
    networks: [default, database]

  postgres:
    image: postgres:18
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    environment:
      POSTGRES_USER: baton
      POSTGRES_DB: baton
      POSTGRES_PASSWORD_FILE: /secrets/postgres-password
    volumes:
      - secrets:/secrets:ro
      - postgres:/var/lib/postgresql
    networks: [database]
    healthcheck:  # over TCP, since the server that sets up a new volume listens only on a socket
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=baton]
      interval: 5s
      start_period: 2m

networks:
  database: {internal: true}  # workers can read the password, but can't reach the server

volumes:
  postgres:
