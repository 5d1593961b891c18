import { SCRIPT, SCRIPT_SHA, type Reply } from './script.js';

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

/** The number of keys, the keys, and then their arguments. */
export type ScriptInput = (string | number | Buffer)[];

type Command = 'evalsha' | 'eval' | 'exists' | 'ping' | 'config';
type Commands = Record<`${Command}Buffer`, (...args: ScriptInput) => Promise<unknown>>;

/** Not through `callBuffer`, whose command ioredis 5 loses under `enableAutoPipelining`. */
export function send(
  client: RedisClient,
  command: Command,
  ...args: ScriptInput
): Promise<unknown> {
  return (client as RedisClient & Commands)[`${command}Buffer`](...args);
}

export function runScript(client: RedisClient, input: ScriptInput): Promise<Reply[]> {
  return send(client, 'evalsha', SCRIPT_SHA, ...input).catch((error: unknown) => {
    // After a restart, a failover or SCRIPT FLUSH. EVAL also loads the script.
    if (!hasCode(error, 'NOSCRIPT')) throw error;
    return send(client, 'eval', SCRIPT, ...input);
  }) as Promise<Reply[]>;
}

export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.some((code) => (error as Error | null)?.message.startsWith(code));
}
