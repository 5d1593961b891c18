services:
  app-1:
    extends: { file: ../app.yaml, service: app-1 }
    environment: &environment
      REDIS_URL: redis://redis:6379
    depends_on: &dependencies
      - redis
  app-2:
    extends: { file: ../app.yaml, service: app-2 }
    environment: *environment
    depends_on: *dependencies
  redis:
    image: redis:8
    command: redis-server --appendonly yes --maxmemory-policy noeviction
