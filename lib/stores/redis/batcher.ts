import { refuse } from '../../core/errors.js';
import { hasCode, type ScriptInput } from './client.js';
import { isUnreadable, type Arguments, type Reply } from './script.js';

/** This many go at once, so that Redis works on them while the turn's next ones are collected. */
const EAGER_BATCH = 8;
/** Keeps one script call short, since Redis does nothing else meanwhile. */
const MAX_BATCH = 128;

interface Pending {
  readonly key: string;
  readonly args: Arguments;
  resolve(reply: Reply): void;
  reject(error: unknown): void;
}

/** Sends the operations of one turn of the event loop several to a script call, to save socket writes. */
export class Batcher {
  private queue: Pending[] = [];
  private isBusy = false;

  constructor(
    private readonly send: (input: ScriptInput) => Promise<(Reply | Error)[]>,
    /** False on a Cluster, where one call cannot span slots. */
    private mayCombine: boolean,
    /** Whether a batch waits for the one before it, because each blocks the connection. */
    private readonly isSerial = false,
  ) {}

  add(key: string, args: Arguments): Promise<Reply> {
    return new Promise((resolve, reject) => {
      const pending = { key, args, resolve, reject };
      if (!this.mayCombine) return void this.dispatch([pending]);
      this.queue.push(pending);
      if (this.queue.length === EAGER_BATCH && !this.isSerial) {
        void this.dispatch(this.queue.splice(0));
      }
      if (this.isBusy) return;
      this.isBusy = true;
      setImmediate(() => void this.flush());
    });
  }

  private async flush(): Promise<void> {
    while (this.queue.length > 0) {
      const sent = this.dispatch(this.queue.splice(0, MAX_BATCH));
      if (this.isSerial) await sent;
    }
    this.isBusy = false;
  }

  private async dispatch(batch: Pending[]): Promise<void> {
    const input: ScriptInput = [batch.length];
    for (const { key } of batch) input.push(key);
    for (const { args } of batch) input.push(...args);
    try {
      const replies = await this.send(input);
      batch.forEach((pending, index) => {
        const reply = replies[index] as Reply | Error;
        if (reply instanceof Error) pending.reject(reply);
        else if (isUnreadable(reply)) {
          pending.reject(refuse.unreadable('Redis holds something else under it'));
        } else pending.resolve(reply);
      });
    } catch (error) {
      // A proxy in front of a cluster, which looks like one server to the client.
      if (hasCode(error, 'CROSSSLOT')) this.mayCombine = false;
      // A full Redis refuses a write, but can still answer the batch's replays.
      if (batch.length > 1 && /\b(CROSSSLOT|OOM)\b/.test(String(error))) {
        for (const pending of batch) void this.dispatch([pending]);
        return;
      }
      // ioredis attaches the command, and with it the responses that were being stored.
      for (const field of ['command', 'previousErrors', 'lastNodeError']) {
        Reflect.deleteProperty(Object(error) as object, field);
      }
      for (const pending of batch) pending.reject(error);
    }
  }
}
