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
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ['127.0.0.1:9090:9090']
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
