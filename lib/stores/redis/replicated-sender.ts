import { scheduler } from 'node:timers/promises';
import type { ScriptCall, ScriptSender, WaitingConnection } from './driver.js';
import { isYes } from './scripts.js';

/** ioredis copies a whole pipeline into one Buffer. */
const MAX_CALLS_PER_WAIT = 128;

interface ReplicationOptions {
  readonly open: (replicas: number, timeout: number) => WaitingConnection;
  readonly replicas: number;
  readonly timeout: number;
  /** False if two keys may live on different servers, which each need their own WAIT. */
  readonly sharesWait: boolean;
}

/** Redis has answered, but not that enough replicas have the write. */
export class Unconfirmed extends Error {}

interface QueuedCall {
  readonly call: ScriptCall;
  resolve(reply: unknown): void;
  reject(error: unknown): void;
}

/**
 * Sends a script call, and fails it if what it wrote does not reach enough replicas. A WAIT blocks
 * the connection, so the calls that arrive meanwhile queue up and share the next one.
 */
export class ReplicatedSender implements ScriptSender {
  private readonly queue: QueuedCall[] = [];
  private isSending = false;
  private connection?: WaitingConnection;
  private stopWaiting?: () => void;

  constructor(readonly options: ReplicationOptions) {}

  open(): WaitingConnection {
    const { open, replicas, timeout } = this.options;
    return (this.connection ??= open(replicas, timeout));
  }

  close(): void {
    this.connection?.close();
    this.connection = undefined;
    // ioredis 5 never settles the calls of a connection that is closed while it reconnects.
    this.stopWaiting?.();
  }

  send(call: ScriptCall): Promise<unknown> {
    return new Promise((resolve, reject) => {
      const queued = { call, resolve, reject };
      if (!this.options.sharesWait) return void this.sendAndWait([queued]);
      this.queue.push(queued);
      if (!this.isSending) void this.sendQueue();
    });
  }

  private async sendQueue(): Promise<void> {
    this.isSending = true;
    do {
      // Lets the other calls of this turn of the event loop join.
      await scheduler.yield();
      await new Promise<void>((resolve) => {
        this.stopWaiting = resolve;
        void this.sendAndWait(this.queue.splice(0, MAX_CALLS_PER_WAIT)).then(resolve);
      });
    } while (this.queue.length > 0);
    this.isSending = false;
  }

  private async sendAndWait(group: QueuedCall[]): Promise<void> {
    const { replicas, timeout } = this.options;
    try {
      const { results, waited } = await this.open().sendAndWait(group.map(({ call }) => call));
      const reached = waited?.status === 'fulfilled' ? Number(waited.value) : 0;
      const shortfall =
        waited?.status === 'rejected'
          ? `Redis did not confirm the write. If it has no WAIT, remove waitForReplicas. ${String(waited.reason)}`
          : `The write reached ${reached} of ${replicas} Redis replicas within ${timeout} ms. ` +
            'Check the replicas, or adjust waitForReplicas or replicaTimeout.';
      group.forEach((queued, index) => {
        const result = results[index];
        if (result?.status !== 'fulfilled') queued.reject(result?.reason);
        // A read needs no replica, so a replay still works while they are away.
        else if (reached >= replicas || !isYes(result.value)) queued.resolve(result.value);
        else queued.reject(new Unconfirmed(shortfall));
      });
    } catch (error) {
      for (const queued of group) queued.reject(error);
    }
  }
}
