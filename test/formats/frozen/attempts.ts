// Runs a scenario's work, and ends its first attempt in the ways that leave rows behind.
import type {
  IdempotencyOptions,
  IdempotencyService,
  ListOptions,
  Resolution,
} from 'nestjs-idempotency';
import { until } from '../../support/servers/process.js';
import { gate, tampered } from '../../support/tools.js';
import { startService, type Call } from './calls.js';
import type { Database } from './fixture.js';

/** So long that a frozen key keeps its state for decades, with its times as they were written. */
const lease = `${30 * 365}d`;
export const ttl = `${60 * 365}d`;

/** Each effect is counted, and its value says which attempt had it. */
export type Work = (attempt, effect: (name: string) => Promise<{ by: string }>) => unknown;

export interface Scenario {
  /** The first call, and its retry. */
  call: Call;
  module?: IdempotencyOptions;
  /** By default one effect, named `pay`. */
  work?: Work;
  /** What becomes of the first call. By default it finishes. */
  first?: Ending;
  /** The fixtures that have it. By default all do. */
  only?: string[];
  /** Later versions must read these rows, but may store the same call in another way. */
  isReadOnly?: boolean;

  ref: string;
  /** What `list` says of it, and how many years it is kept. */
  listed?: { key?: string; process?: string; state: string; years: number };
  /** What `list` is given. */
  filter?: ListOptions;
  /** What `inspect` says of its steps. */
  steps?: string[];
  /** Happens as soon as the retry has found the frozen row. */
  meanwhile?: (service: IdempotencyService, ref: string) => Promise<unknown>;
  retry: { answer: unknown; runs: string[] };
}

export interface Changes extends Partial<Pick<Scenario, 'call' | 'module' | 'work'>> {
  /** Replaces methods of the store. */
  methods?: (store) => object;
  /** Runs before each effect. */
  before?: (effect: string) => unknown;
}

/** One scenario on one database. Each call of it gets an app and a store of its own. */
export class Stage {
  constructor(
    readonly database: Database,
    readonly scenario: Scenario,
  ) {}

  service() {
    return startService(this.module());
  }

  async call(by: string, changes: Changes = {}) {
    const { call, work = (_, effect) => effect('pay') } = { ...this.scenario, ...changes };
    const runs: string[] = [];
    const effect = async (name) => (await changes.before?.(name), runs.push(name), { by });
    return { answer: await call(this.module(changes), (attempt) => work(attempt, effect)), runs };
  }

  /** Makes the first call on an empty database, and gives the rows that it leaves. */
  async write() {
    await this.database.load({});
    await (this.scenario.first ?? finishes())(this);
    const tables = Object.entries(await this.database.dump());
    return Object.fromEntries(tables.filter(([, rows]) => rows.length > 0));
  }

  private module({ module, methods }: Changes = {}) {
    const store = this.database.newStore();
    // The check at boot would leave its trial rows in a dump.
    const own = tampered(store, { startStep: store['startStep']?.bind(store) });
    Object.assign(store, { check: async () => [] }, methods?.(own));
    return { lease, ttl, storeTimeout: '20s', ...this.scenario.module, ...module, store };
  }
}

export type Ending = (stage: Stage) => Promise<unknown>;

export const inTurn =
  (...endings: Ending[]): Ending =>
  async (stage) => {
    for (const ending of endings) await ending(stage);
  };

export const finishes =
  (changes?: Changes): Ending =>
  (stage) =>
    stage.call('first', changes);

export const throwsAt =
  (effect: string, changes?: Changes): Ending =>
  (stage) => {
    const failure = new Error('The work failed.');
    const before = (name) => name === effect && Promise.reject(failure);
    return stage
      .call('first', { ...changes, before })
      .catch((error: Error) => error === failure || Promise.reject(error));
  };

/** The attempt stays at that effect until the test ends. */
export const hangsAt =
  (effect: string, changes?: Changes): Ending =>
  (stage) => {
    const hold = gate();
    const before = (name) => name === effect && hold.pass();
    const ended = stage.call('first', { ...changes, before });
    const tooSoon = ({ answer }) => Promise.reject(new Error(`It ended with ${answer}.`));
    return Promise.race([hold.reached, ended.then(tooSoon)]);
  };

/** The store is asked for a lease of 1 ms. The engine knows only the long one, and so never renews. */
const briefLease = (store) => ({
  claim: (key, claim) => store.claim(key, { ...claim, lease: 1 }),
  complete: (key, claim, record) => store.complete(key, { ...claim, lease: 1 }, record),
  ...(store.startStep && {
    startStep: ({ slot, claim, ...rest }) =>
      store.startStep({
        ...rest,
        slot: { ...slot, claim: { ...slot.claim, lease: 1 } },
        claim: { ...claim, lease: 1 },
      }),
  }),
});

export const diesAt = (effect: string, changes?: Changes) =>
  inTurn(hangsAt(effect, { ...changes, methods: briefLease }), async (stage) => {
    const service = stage.service();
    const inspect = () => service.inspect(stage.scenario.ref, { from: 'ref' });
    await until('the lease to lapse', async () => (await inspect())?.state === 'abandoned');
  });

/** The claim's own lease lapses, and only its renewal keeps the key running. */
export const isRenewed = hangsAt('pay', {
  methods: (store) => ({
    claim: (key, claim) =>
      briefLease(store)
        .claim(key, claim)
        .finally(() => store.renew(key, claim)),
  }),
});

/** The store refuses the result and takes the mark. The next try at the result is held up. */
export const isMarkedDone: Ending = (stage) => {
  const hold = gate();
  let writes = 0;
  const methods = (store) => ({
    async complete(...given) {
      if (++writes === 1) throw new Error('The store is full.');
      if (writes > 2) await hold.pass();
      return store.complete(...given);
    },
  });
  return stage.call('first', { methods });
};

export const isResolved =
  (key: string, result: Resolution, options): Ending =>
  (stage) =>
    stage.service().resolve(key, result, options);
