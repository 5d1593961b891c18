services:
  app-1:
    extends: { file: ../app.yaml, service: app-1 }
    environment: &environment
      REDIS_CLUSTER: redis-1:6379,redis-2:6379,redis-3:6379
    depends_on: &dependencies
      create-cluster: { condition: service_completed_successfully }
  app-2:
    extends: { file: ../app.yaml, service: app-2 }
    environment: *environment
    depends_on: *dependencies
  redis-1: &node
    image: redis:8
    command: redis-server --cluster-enabled yes --appendonly yes
    healthcheck: { test: redis-cli ping, interval: 1s }
  redis-2: *node
  redis-3: *node
  create-cluster:
    image: redis:8
    command:
      - sh
      - -c
      - >-
        redis-cli -h redis-1 cluster info | grep -q cluster_known_nodes:3 ||
        redis-cli --cluster create redis-1:6379 redis-2:6379 redis-3:6379 --cluster-yes
    depends_on:
      redis-1: { condition: service_healthy }
      redis-2: { condition: service_healthy }
      redis-3: { condition: service_healthy }
