const { env } = process;

/** What the environment sets. README.md describes each variable. */
export const config = {
  databaseUrl: env.DATABASE_URL,
  redisUrl: env.REDIS_URL,
  redisCluster: env.REDIS_CLUSTER,
  redisSentinels: env.REDIS_SENTINELS,
  rabbitmqUrl: env.RABBITMQ_URL,
  providerUrl: env.PROVIDER_URL,
  apiKeys: env.API_KEYS,
  adminToken: env.ADMIN_TOKEN,
  webhookSecret: env.WEBHOOK_SECRET,
  // The library checks these two, and stops the boot if one is wrong.
  lease: env.LEASE || undefined,
  undoAfter: env.UNDO_AFTER || undefined,
};
