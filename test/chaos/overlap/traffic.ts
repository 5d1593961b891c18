import { setTimeout as sleep } from 'node:timers/promises';
import { chance } from '../../support/random.js';
import { isFinal, now, type Operation } from '../history.js';
import type { Retries, Rig } from '../rig.js';
import { idOf, sentFor } from '../users.js';
import { LARGE } from './settings.js';
import type { Stage } from './stage.js';

/** A client leaves a key that takes longer to retry by itself, and starts the next. */
const ATTENTION = 600;
/** For each client. Without a limit, an outage's refusals would be most of the run. */
const WAITING_KEYS = 8;
const MAX_TRIES = 60;

/** The clients of the overlap campaigns. They back off between retries. */
export class Traffic {
  /** While this is false, the steady clients start nothing. */
  isSteady = true;
  private readonly waiting = new Set<Promise<void>>();

  constructor(
    private readonly rig: Rig,
    private readonly stage: Pick<Stage, 'pace' | 'strictShare'>,
    private readonly seed: string,
    private readonly clients: number,
  ) {}

  /** Starts a new key, and resolves when it has its answer. */
  start(kind?: string, stall?: number): Promise<void> {
    const id = idOf(this.rig.operations.length, kind);
    const isStrict = chance(this.seed, id, 'strict') < this.stage.strictShare;
    const operation: Operation = { id, isStrict, exchanges: [] };
    this.rig.operations.push(operation);
    const sent = { ...sentFor(operation), stall };
    return this.track(this.rig.perform(operation, sent, this.retries(id, 0)));
  }

  /** A client that stops reading a large response, and meanwhile asks for it again. */
  readSlowly(stall: number): void {
    void this.start(LARGE, stall);
  }

  /** Keeps new keys and repeats coming until `action` is over. */
  async steadyDuring(action: Promise<unknown>): Promise<void> {
    let isOver = false;
    const client = async () => {
      while (!isOver) {
        const mayStart = this.isSteady && this.waiting.size < this.clients * WAITING_KEYS;
        await Promise.all([sleep(this.stage.pace), mayStart && this.visit()]);
      }
    };
    await Promise.all([action.finally(() => (isOver = true)), this.eachClient(client)]);
  }

  /** Starts keys at a fixed rate, whatever becomes of them. Returns those keys. */
  async flood(perSecond: number, duration: number): Promise<Operation[]> {
    const keys: Operation[] = [];
    for (const from = now(); now() - from < duration;) {
      await sleep(5);
      while (keys.length < ((now() - from) / 1000) * perSecond) {
        void this.start();
        keys.push(this.rig.operations.at(-1)!);
      }
    }
    return keys;
  }

  async settled(): Promise<void> {
    await Promise.all(this.waiting);
  }

  /** Every key once more, to find a record that the store has lost since. */
  async sendAllAgain(): Promise<void> {
    const queue = this.rig.operations.values();
    await this.eachClient(async () => {
      for (const operation of queue) {
        if (!operation.exchanges.some(isFinal)) continue;
        const again = { ...operation, exchanges: [] };
        await this.rig.perform(again, sentFor(again), this.retries(again.id, MAX_TRIES));
        operation.exchanges.push(...again.exchanges);
      }
    });
  }

  /** A new key, and then an earlier one again. */
  private async visit(): Promise<void> {
    const { operations } = this.rig;
    const number = operations.length;
    await Promise.race([this.start(), sleep(ATTENTION)]);
    const earlier = operations[Math.floor(chance(this.seed, number, 'which') * number)];
    const repeat = this.track(this.rig.ask(earlier, sentFor(earlier), -number));
    await Promise.race([repeat, sleep(ATTENTION)]);
  }

  private retries(id: string, first: number): Retries {
    const pause = (tries: number) =>
      Math.min(200 * 2 ** tries, 2000) * (0.5 + chance(this.seed, id, tries, 'jitter'));
    return { first, limit: MAX_TRIES, pause };
  }

  private track(request: Promise<void>): Promise<void> {
    this.waiting.add(request);
    return request.then(() => void this.waiting.delete(request));
  }

  private eachClient(client: () => Promise<void>): Promise<unknown> {
    return Promise.all(Array.from({ length: this.clients }, client));
  }
}
