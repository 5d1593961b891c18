import { SCRIPT, SCRIPT_SHA, type Reply } from './script.js';

/** An ioredis 5 or 6 client: standalone, Sentinel or Cluster. These are the members that are used. */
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

/** The number of keys, the keys, and then their arguments. */
export type ScriptInput = (string | number | Buffer)[];

export function runScript(client: RedisClient, input: ScriptInput): Promise<Reply[]> {
  return client.callBuffer('evalsha', [SCRIPT_SHA, ...input]).catch((error: unknown) => {
    // After a restart, a failover or SCRIPT FLUSH. EVAL also loads the script.
    if (!hasCode(error, 'NOSCRIPT')) throw error;
    return client.callBuffer('eval', [SCRIPT, ...input]);
  }) as Promise<Reply[]>;
}

export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.some((code) => (error as Error | null)?.message.startsWith(code));
}
