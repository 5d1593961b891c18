services:
  app-1:
    extends: { file: ../app.yaml, service: app-1 }
    environment: &environment
      REDIS_SENTINELS: sentinel-1:26379,sentinel-2:26379,sentinel-3:26379
    depends_on: &dependencies
      - sentinel-1
      - sentinel-2
      - sentinel-3
  app-2:
    extends: { file: ../app.yaml, service: app-2 }
    environment: *environment
    depends_on: *dependencies
  redis:
    image: redis:8
    command: redis-server --appendonly yes --maxmemory-policy noeviction
  # Two replicas, so that waitForReplicas: 1 is still met after a failover. Waiting for both is
  # safer and less available: see docs/reference/stores.md.
  replica-1: &replica
    image: redis:8
    command: redis-server --appendonly yes --replicaof redis 6379
    depends_on: [redis]
  replica-2: *replica
  sentinel-1: &sentinel
    image: redis:8
    # Sentinel rewrites its file, so it gets one of its own.
    command:
      - sh
      - -c
      - >-
        echo "sentinel monitor primary $$(getent hosts redis | cut -d' ' -f1) 6379 2" > sentinel.conf &&
        echo 'sentinel down-after-milliseconds primary 5000' >> sentinel.conf &&
        exec redis-server sentinel.conf --sentinel
    depends_on: [replica-1, replica-2]
  sentinel-2: *sentinel
  sentinel-3: *sentinel
