import { MemoryStore } from 'nestjs-idempotency';
import { createIdempotency } from 'nestjs-idempotency/core';
import { pass, sleep } from '../../support/clock.js';
import { outcomeOf } from '../../support/instances.js';
import { chance } from '../../support/random.js';
import { tampered } from '../../support/tools.js';
import { Connection } from './network.js';

const LEASE = 1000;
const OPTIONS = { lease: LEASE, storeTimeout: 200, logger: { warn() {}, error() {} } };
export const KEYS = ['retry-1', 'retry-2', 'retry-3', 'reject-1', 'reject-2'];

export interface Weather {
  /** The share of store calls that go wrong. */
  mishaps?: number;
  deaths?: boolean;
  /** One that outlasts the lease, and ends at another time for each instance. */
  outage?: boolean;
  /** Outages that one instance has alone. */
  partitions?: boolean;
}

/** One call, and what became of it. Times are positions in the order of events. */
export interface Entry {
  id: string;
  key: string;
  fingerprint: string;
  connection: Connection;
  startedAt?: number;
  isTakeover?: boolean;
  work?: 'succeeded' | 'failed';
  answer?: string;
  answeredAt?: number;
}

/** Three instances on one store, driven by a seed alone. */
export class World {
  readonly entries: Entry[] = [];
  /** The store's own account of each claim that it granted, and each record that it took. */
  readonly grants: { key: string; takeover: boolean; at: number }[] = [];
  readonly records: { key: string; at: number }[] = [];
  private draws = 0;
  private events = 0;
  private readonly store;
  private readonly instances;

  constructor(
    private readonly seed: string,
    private readonly weather: Weather,
    sabotage = (store) => store,
  ) {
    const store = sabotage(new MemoryStore());
    const keyOf = (storeKey) => storeKey.split(':').at(-1);
    this.store = tampered(store, {
      claim: async (key, claim) => {
        const found = await store.claim(key, claim);
        const { state, takeover } = found;
        if (state === 'acquired') {
          this.grants.push({ key: keyOf(key), takeover, at: ++this.events });
        }
        return found;
      },
      complete: async (key, claim, record) => {
        const isStored = await store.complete(key, claim, record);
        if (isStored) this.records.push({ key: keyOf(key), at: ++this.events });
        return isStored;
      },
    });
    this.instances = [0, 1, 2].map(() => this.newInstance());
  }

  /** Plays the faults, lets them pass, and then calls each key once more. */
  async play(): Promise<Entry[]> {
    const outageAt = this.weather.outage ? Math.floor(this.random() * 8) : -1;
    for (let move = 0; move < 30; move++) {
      if (move === outageAt) this.outage(this.instances);
      const index = Math.floor(this.random() * 3);
      if (this.weather.deaths && this.random() < 0.1) this.replace(index);
      if (this.weather.partitions && this.random() < 0.15) this.outage([this.instances[index]]);
      this.call(this.instances[index], this.pick(KEYS), this.random() < 0.1 ? 'other' : 'same');
      await pass(this.pick([0, 0, 10, 100, 400, LEASE]));
    }
    for (const { connection } of this.instances) connection.mishaps = 0;
    await pass(20_000);

    const judge = this.newInstance(0);
    const last = KEYS.map((key) => this.call(judge, key, 'same'));
    await pass(5000);
    return last;
  }

  private call({ service, connection }, key, fingerprint) {
    const entry: Entry = { id: `result ${this.entries.length}`, key, fingerprint, connection };
    this.entries.push(entry);
    const [duration, fails] = [this.pick([0, 50, 700, 2500]), this.random() < 0.4];
    const work = async ({ takeover }) => {
      Object.assign(entry, { startedAt: ++this.events, isTakeover: takeover });
      await sleep(duration);
      if (connection.isDead) await new Promise(() => undefined);
      entry.work = fails ? 'failed' : 'succeeded';
      if (fails) throw new Error('declined');
      return entry.id;
    };
    const onConflict = this.pick(['wait', 'reject']);
    const options = { fingerprint, onConflict, onAbandoned: key.split('-')[0] };
    void outcomeOf(service.execute(key, work, { process: 'default', ...options })).then(
      (answer) => {
        if (!connection.isDead) Object.assign(entry, { answer, answeredAt: ++this.events });
      },
    );
    return entry;
  }

  private outage(instances) {
    const kind = this.pick(['cut', 'frozen']);
    const length = LEASE * (1.5 + this.random() * 2);
    const strike = async ({ service, connection }) => {
      connection.outage = { kind, end: sleep(length + this.random() * 3000) };
      // Every instance has traffic, and so sees the outage.
      void service.inspect('any').catch(() => undefined);
      await connection.outage.end;
      connection.outage = undefined;
    };
    for (const instance of instances) if (!instance.connection.outage) void strike(instance);
  }

  private replace(index) {
    this.instances[index].connection.isDead = true;
    this.instances[index] = this.newInstance();
  }

  private newInstance(mishaps = this.weather.mishaps ?? 0) {
    const connection = Object.assign(new Connection(this.store, this.random), { mishaps });
    return { connection, service: createIdempotency({ store: connection.store, ...OPTIONS }) };
  }

  private readonly random = () => chance(this.seed, this.draws++);

  private pick<T>(choices: T[]): T {
    return choices[Math.floor(this.random() * choices.length)];
  }
}
