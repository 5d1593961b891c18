import { scheduler } from 'node:timers/promises';
import type { BatchPermit } from './batch-permit.js';
import type { ScriptInput } from './driver.js';
import { foreignValue, isReply, isUnreadable, pack, type Command, type Reply } from './script.js';

/** Keeps one script call short, since Redis does nothing else meanwhile. */
const MAX_BATCH = 128;
/** A call's arguments count towards `maxmemory`, so a large call can make Redis evict keys. */
const MAX_BATCH_BYTES = 256 * 1024;

const ODD_REPLY = 'The Redis client gave a reply that is neither a Buffer nor a number.';

interface Pending {
  readonly key: string;
  readonly command: Command;
  resolve(reply: Reply): void;
  reject(error: unknown): void;
}

/** Sends the operations of one turn of the event loop several to a script call, to save socket writes. */
export class Batcher {
  private queue: Pending[] = [];
  private isBusy = false;

  constructor(
    private readonly send: (input: ScriptInput) => Promise<unknown>,
    private readonly permit: BatchPermit,
    /** Whether a batch waits for the one before it, because each blocks the connection. */
    private readonly isSerial = false,
  ) {}

  add(key: string, command: Command): Promise<Reply> {
    return new Promise((resolve, reject) => {
      const pending = { key, command, resolve, reject };
      if (this.permit.isRuledOut) return void this.dispatch([pending]);
      this.queue.push(pending);
      if (this.isBusy) return;
      this.isBusy = true;
      void scheduler.yield().then(() => this.flush());
    });
  }

  private async flush(): Promise<void> {
    while (this.queue.length > 0) {
      const sent = this.dispatch(this.takeBatch());
      if (this.isSerial) await sent;
    }
    this.isBusy = false;
  }

  private takeBatch(): Pending[] {
    // Where each batch waits for the replicas, more batches would hold results back for longer.
    let room = this.isSerial ? Infinity : MAX_BATCH_BYTES;
    let count = 0;
    for (const { command } of this.queue) {
      room -= command.record.length;
      if (count === MAX_BATCH || (count > 0 && room < 0)) break;
      count++;
    }
    return this.queue.splice(0, count);
  }

  private async dispatch(batch: Pending[]): Promise<void> {
    if (batch.length > 1 && !this.permit.mayCombine()) return this.dispatchEach(batch);
    const keys = batch.map(({ key }) => key);
    try {
      const args = pack(batch.map(({ command }) => command));
      const replies = (await this.send({ keys, args })) as unknown[];
      batch.forEach((pending, index) => {
        const reply = replies[index];
        if (reply instanceof Error) pending.reject(reply);
        else if (!isReply(reply)) pending.reject(new Error(ODD_REPLY));
        else if (isUnreadable(reply)) pending.reject(foreignValue());
        else pending.resolve(reply);
      });
    } catch (error) {
      // A proxy in front of a cluster, which looks like one server to the client.
      if (/\bCROSSSLOT\b/.test(String(error))) this.permit.ruleOut();
      // A full Redis refuses a write, but can still answer the batch's replays.
      if (batch.length > 1 && /\b(CROSSSLOT|OOM)\b/.test(String(error))) {
        return this.dispatchEach(batch);
      }
      // ioredis attaches the command, and with it the responses that were being stored.
      for (const field of ['command', 'previousErrors', 'lastNodeError']) {
        Reflect.deleteProperty(Object(error) as object, field);
      }
      for (const pending of batch) pending.reject(error);
    }
  }

  private async dispatchEach(batch: Pending[]): Promise<void> {
    await Promise.all(batch.map((pending) => this.dispatch([pending])));
  }
}
