import { setTimeout as sleep } from 'node:timers/promises';
import { chance } from '../../support/random.js';
import { isFinal, now, type Operation } from '../history.js';
import type { Rig } from '../rig.js';
import { idOf, sentFor } from '../users.js';
import { LARGE } from './settings.js';
import type { Stage } from './stage.js';

/** A client leaves a key that takes longer to retry by itself, and starts the next. */
const ATTENTION = 600;
/** For each client. Without a limit, an outage's refusals would be most of the run. */
const WAITING_KEYS = 8;
/** How often a client acts as if its answer had been lost, and asks again. */
const LOST_ANSWERS = 0.5;
const MAX_TRIES = 60;
const PATIENCE = 1000;
/** Each has its own try numbers, so its own choices of instance. */
const OCCASIONS = ['first', 'after a lost answer', 'at the end'] as const;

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
  start(): Promise<void> {
    return this.track(this.send(this.newOperation(), 'first'));
  }

  /** A client that stops reading a large response, and meanwhile asks for it again. */
  readSlowly(stall: number): void {
    void this.track(this.send(this.newOperation(LARGE), 'first', stall));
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
        if (operation.exchanges.some(isFinal)) await this.send(operation, 'at the end');
      }
    });
  }

  /** A new key, and then an earlier one again. */
  private async visit(): Promise<void> {
    const { operations } = this.rig;
    const number = operations.length;
    const operation = this.newOperation();
    const earlier = operations[Math.floor(chance(this.seed, number, 'earlier') * number)];
    const requests = async () => {
      await this.send(operation, 'first');
      if (chance(this.seed, number, 'lost') < LOST_ANSWERS) {
        await this.send(operation, 'after a lost answer');
      }
      await this.rig.ask(earlier, sentFor(earlier), -number);
    };
    await Promise.race([this.track(requests()), sleep(ATTENTION)]);
  }

  private newOperation(kind?: string): Operation {
    const id = idOf(this.rig.operations.length, kind);
    const isStrict = chance(this.seed, id, 'strict') < this.stage.strictShare;
    const operation = { id, isStrict, exchanges: [] };
    this.rig.operations.push(operation);
    return operation;
  }

  /** Retries until the key gets a final answer, whatever it has had before. That answer ends its history. */
  private async send(
    operation: Operation,
    occasion: (typeof OCCASIONS)[number],
    stall?: number,
  ): Promise<void> {
    const fresh: Operation = { ...operation, exchanges: [] };
    const pause = (tries: number) =>
      Math.min(200 * 2 ** tries, 2000) * (0.5 + chance(this.seed, fresh.id, tries, 'jitter'));
    const retries = {
      first: OCCASIONS.indexOf(occasion) * MAX_TRIES,
      limit: MAX_TRIES,
      patience: PATIENCE,
      pause,
    };
    await this.rig.perform(fresh, { ...sentFor(fresh), stall }, retries);
    operation.exchanges.push(
      ...fresh.exchanges.sort((a, b) => Number(isFinal(a)) - Number(isFinal(b))),
    );
  }

  private track(request: Promise<void>): Promise<void> {
    this.waiting.add(request);
    return request.then(() => void this.waiting.delete(request));
  }

  private eachClient(client: () => Promise<void>): Promise<unknown> {
    return Promise.all(Array.from({ length: this.clients }, client));
  }
}
