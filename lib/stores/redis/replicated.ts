import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, send, type RedisClient, type ScriptInput } from './client.js';
import { isYes, SCRIPT, SCRIPT_SHA, type Reply } from './script.js';

const REDIRECT_PAUSE = 25;
const MAX_REDIRECTS = 20;

/**
 * Runs the script and then WAIT. WAIT counts only what its own connection wrote, so the two go in
 * one pipeline, which ioredis sends to one node and does not resume on a new connection. WAIT
 * also blocks that connection, so it is not the app's.
 */
export class ReplicatedWriter {
  private connection?: RedisClient;

  constructor(
    private readonly client: RedisClient,
    private readonly replicas: number,
    private readonly timeout: number,
  ) {}

  async run(input: ScriptInput): Promise<(Reply | Error)[]> {
    const connection = this.open();
    let script = ['evalsha', SCRIPT_SHA];
    for (let redirects = 0; ; redirects++) {
      const commands = [
        ['callBuffer', ...script, ...input],
        ['wait', this.replicas, this.timeout],
        // ioredis 6 resends a redirected write without its WAIT, unless the pipeline has a MULTI.
        ...(connection.isCluster ? [['multi'], ['exec']] : []),
      ];
      const [[error, replies] = [], [waitError, reached] = []] =
        (await connection.pipeline(commands).exec()) ?? [];
      if (!error) return this.confirm(replies as Reply[], waitError ? 0 : Number(reached));

      if (redirects === MAX_REDIRECTS || !hasCode(error, 'NOSCRIPT', 'MOVED', 'ASK', 'TRYAGAIN')) {
        throw error;
      }
      if (hasCode(error, 'NOSCRIPT')) {
        script = ['eval', SCRIPT];
      } else {
        // A pipeline follows no redirection. A single command does, and updates the slot map.
        await send(connection, 'exists', ...input.slice(1, 2));
        if (!hasCode(error, 'MOVED')) await sleep(REDIRECT_PAUSE);
      }
    }
  }

  open(): RedisClient {
    // Its errors reach the callers, and the app's own client reports the same outage.
    return (this.connection ??= withoutErrorLog(this.client.duplicate()));
  }

  close(): void {
    this.connection?.disconnect();
    this.connection = undefined;
  }

  /** A read needs no replica, so a replay still works while they are away. */
  private confirm(replies: Reply[], reached: number): (Reply | Error)[] {
    if (reached >= this.replicas) return replies;
    const error = new Error(
      `The write reached ${reached} of ${this.replicas} Redis replicas within ${this.timeout} ms.`,
    );
    return replies.map((reply) => (isYes(reply) ? error : reply));
  }
}

function withoutErrorLog(connection: RedisClient): RedisClient {
  connection.on('error', () => undefined);
  return connection;
}
