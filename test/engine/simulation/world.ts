import { pass } from '../../support/clock.js';
import { App, LEASE, STORE_TIMEOUT, type Workload } from './app.js';
import { Database } from './database.js';
import { Dice } from './dice.js';
import { History, type Shutdown } from './history.js';
import { Connection } from './network.js';
import { CHECKOUTS, Shop, TTL } from './shop.js';
import { never, wait } from './timers.js';

const KEYS = ['retry-1', 'retry-2', 'retry-3', 'reject-1', 'reject-2'];

/** The most that the manual allows a shutdown. */
export const LONGEST_SHUTDOWN = 70_000;

export interface Weather extends Workload {
  /** The share of store calls that go wrong. */
  mishaps?: number;
  /** The share of commits that fail, are slow, or lose their reply. */
  badCommits?: number;
  deaths?: boolean;
  /** One that outlasts the lease, and ends at another time for each instance. */
  outage?: boolean;
  /** Outages that one instance has alone. */
  partitions?: boolean;
  /** An instance closes gracefully while calls still reach it, and another takes its place. */
  restarts?: boolean;
  /** An instance stands still, for longer than its lease. */
  pauses?: boolean;
  /** Some instances have no follow-ups, as during a deploy. */
  olderInstances?: boolean;
  /** Half way through, every instance dies, and none comes back until the keys have expired. */
  downtime?: boolean;
}

/** Three instances on one store, driven by a seed alone. */
export class World {
  private readonly history = new History();
  private readonly database = new Database(this.history);
  private readonly dice: Dice;
  private readonly store;
  private readonly apps: App[];
  private readonly closing = new Set<App>();
  private keys: string[];

  constructor(
    seed: string,
    private readonly weather: Weather,
    sabotage = (store) => store,
  ) {
    this.dice = new Dice(seed);
    this.store = sabotage(this.database);
    this.keys = weather.checkouts ? CHECKOUTS : KEYS;
    this.apps = [0, 1, 2].map((index) => this.startApp(index));
  }

  /** Plays the faults, lets them pass, and then calls each key once more. */
  async play(): Promise<History> {
    const { dice, weather, apps } = this;
    const outageAt = weather.outage ? Math.floor(dice.random() * 8) : -1;
    for (let move = 0; move < 30; move++) {
      if (move === outageAt) this.outage(apps);
      if (weather.downtime && move === 15) await this.goDown();
      const index = dice.pick([0, 1, 2]);
      if (weather.deaths && dice.odds(0.1)) this.kill(index);
      if (weather.restarts && dice.odds(0.15)) void this.restart(index);
      if (weather.partitions && dice.odds(0.15)) this.outage([apps[index]]);
      if (weather.pauses && dice.odds(0.2)) void apps[index].pause(dice.pick([1200, 3500, 6000]));
      const app = dice.pick([apps[index], apps[index], ...this.closing]);
      const key = dice.pick(this.keys);
      const isKnown = this.history.calls.some((call) => call.key === key);
      if (app instanceof Shop && isKnown && dice.odds(0.35)) app.repair(key);
      else app.call(key, dice.odds(0.1) ? 'other' : 'same');
      await pass(dice.pick([0, 0, 10, 100, 400, LEASE]) * (weather.checkouts ? 2 : 1));
    }
    for (const app of [...apps, ...this.closing]) heal(app.connection);
    for (let time = 0; this.closing.size > 0 && time < LONGEST_SHUTDOWN; time += 1000) {
      await pass(1000);
    }
    await pass(20_000);
    await (weather.checkouts ? this.judgeCheckouts() : this.judge());
    return this.history;
  }

  private async judge() {
    const judge = this.startApp();
    heal(judge.connection);
    const ask = async (key) => {
      const found = await judge.service.inspect(key, { process: 'default' });
      const listedSteps = found?.steps.map(({ name }) => name);
      this.history.endings.push({ listedSteps, last: judge.call(key, 'same') });
    };
    await Promise.all([...KEYS.map(ask), pass(10_000)]);
  }

  /** Only the keys that were undone are called again, since a call would mend what it is there to find. */
  private async judgeCheckouts() {
    const { history, database } = this;
    const rows = () =>
      database.outbox.all().map(({ key, state }) => ({ key, stage: JSON.parse(state).stage }));
    const isBusy = () => rows().some(({ stage }) => !/held|done/.test(stage));
    for (let time = 0; isBusy() && time < 90_000; time += 3000) await pass(3000);
    history.rowsLeft.push(...rows());

    const judge = this.startApp();
    heal(judge.connection);
    const ask = async () => {
      for await (const { key } of judge.service.list({ state: 'failed' })) {
        history.listedAsFailed.push(key);
      }
      const undos = history.followUps.filter(({ isEvent }) => !isEvent);
      for (const key of CHECKOUTS) {
        if (undos.some((undo) => undo.key.startsWith(key))) judge.call(key, 'same');
      }
    };
    await Promise.all([ask(), pass(3000)]);
  }

  private async goDown() {
    for (const app of this.apps) app.exit();
    this.history.downAt = this.history.now();
    await pass(TTL * 1.5);
    for (const index of this.apps.keys()) this.kill(index);
    // A key that has its order would now run again, as any key does after its ttl.
    this.keys = this.keys.filter((key) => this.history.ordersOf(key).length === 0);
  }

  private outage(apps: App[]) {
    const { dice } = this;
    const kind = dice.pick(['cut', 'frozen'] as const);
    const length = LEASE * (1.5 + dice.random() * 2);
    const strike = async ({ service, connection, timers }: App) => {
      const outage = { kind, end: wait(length + dice.random() * 3000) };
      connection.outage = outage;
      // Every instance has traffic, and so sees the outage.
      void timers.own(() => service.inspect('any')).catch(() => undefined);
      await outage.end;
      if (connection.outage === outage) connection.outage = undefined;
    };
    for (const app of apps) if (!app.connection.outage) void strike(app);
  }

  private kill(index: number) {
    this.apps[index].connection.isDead = true;
    this.apps[index].exit();
    this.apps[index] = this.startApp(index);
  }

  private async restart(index: number) {
    const { history, dice } = this;
    const app = this.apps[index];
    const { connection } = app;
    this.apps[index] = this.startApp(index);
    if (connection.mishaps > 0) {
      const luck = dice.pick(['heals', 'heals', 'stays', 'falls silent']);
      if (luck === 'heals') heal(connection);
      if (luck === 'falls silent') connection.outage = { kind: 'frozen', end: never() };
    }
    const isReachable = connection.mishaps === 0 && !connection.outage;
    const shutdown: Shutdown = { connection, isReachable, duration: Infinity };
    history.shutdowns.push(shutdown);

    const startTime = performance.now();
    this.closing.add(app);
    await app.timers.own(() => app.service.close());
    this.closing.delete(app);
    shutdown.duration = performance.now() - startTime;
    await wait(0);
    shutdown.endedAt = history.now();
    shutdown.claimsLeft = this.database.countClaims(connection.tokens);
    connection.isDead = !isReachable;
    if (isReachable) {
      connection.isClientClosed = true;
      // A call that nobody needs any more, such as a last renewal, keeps the timer of its deadline.
      if (connection.unanswered > 0) await wait(STORE_TIMEOUT * 2);
      shutdown.timersLeft = app.timers.pending.size;
      // The app's own transactions may still be ending.
      await wait(3000);
    }
    app.exit();
  }

  private startApp(index?: number): App {
    const { mishaps = 0, badCommits = 0, checkouts, olderInstances } = this.weather;
    const connection = new Connection(this.database, this.store, this.dice.random);
    Object.assign(connection, { mishaps, badCommits, failingFollowUps: 0.25 });
    if (!checkouts) return new App(connection, this.weather, this.history, this.dice);
    const shop = new Shop(connection, this.weather, this.history, this.dice);
    if (!olderInstances || index !== 0) shop.registerFollowUps();
    return shop;
  }
}

function heal(connection: Connection) {
  connection.mishaps = connection.badCommits = connection.failingFollowUps = 0;
}
