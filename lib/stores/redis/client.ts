/** An ioredis 5 or 6 client: standalone, Sentinel or Cluster. It is told by these members. */
export interface RedisClient {
  readonly isCluster: boolean;
  callBuffer(command: string, args: (string | number | Buffer)[]): Promise<unknown>;
  pipeline(commands: unknown[][]): {
    exec(): Promise<[error: Error | null, reply: unknown][] | null>;
  };
  duplicate(): RedisClient;
  disconnect(): void;
  on(event: 'error', listener: () => void): unknown;
  nodes?(role: 'master'): RedisClient[];
}

/** A client, Cluster, Sentinel or pool of node-redis 5 or 6. It is told by these members. */
export interface NodeRedisClient {
  readonly isOpen: boolean;
  withTypeMapping(mapping: Record<never, never>): {
    eval(
      script: string,
      input: { keys: string[]; arguments: (string | Buffer)[] },
    ): Promise<unknown>;
    evalSha(
      sha: string,
      input: { keys: string[]; arguments: (string | Buffer)[] },
    ): Promise<unknown>;
  };
}
