import { Contender, type Traffic, type Turn } from './contender.js';
import type { Setup } from './server/setup.js';

/** Few enough that the machine hardly changes between two turns. */
const REQUESTS_A_TURN = 500;

export interface Method {
  /** Two processes of one program differ in speed for as long as they live, so each is started anew. */
  readonly launches: number;
  readonly rounds: number;
  /** Rounds that are not counted. */
  readonly warmUp: number;
  readonly connections: number;
  /** Whether wrk sends the rounds that count. Each of its turns takes a second. */
  readonly wrk: boolean;
}

/** What one request took in one launch, in microseconds. */
export interface Cost {
  /** CPU time of the server and the store together. */
  readonly cpu: number;
  readonly storeCpu: number;
  readonly elapsed: number;
}

/** The costs of each setup, one for each launch. */
export type Costs<Name extends string> = Record<Name, Cost[]>;

/** The setups take short turns, so that a drift of the machine costs them all the same. */
export async function contest<Name extends string>(
  setups: Record<Name, Setup>,
  traffics: Traffic[],
  { launches, rounds, warmUp, connections, wrk }: Method,
): Promise<Map<Traffic, Costs<Name>>> {
  const names = Object.keys(setups) as Name[];
  const noCosts = (): Costs<Name> =>
    Object.fromEntries(names.map((name) => [name, [] as Cost[]])) as Costs<Name>;
  const results = new Map(traffics.map((traffic) => [traffic, noCosts()]));

  for (let launch = 0; launch < launches; launch++) {
    // Each takes each place in the order, in case one is better.
    names.push(...names.splice(0, 1));
    const contenders = await Promise.all(
      names.map((name) => Contender.start(setups[name], connections)),
    );
    for (let round = 0; round < warmUp; round++) {
      for (const traffic of traffics) {
        await Promise.all(contenders.map((each) => each.send(traffic, REQUESTS_A_TURN)));
      }
    }
    for (const [traffic, costs] of results) {
      // wrk hangs up at the end of a turn, and that code must warm up too.
      for (let round = 0; wrk && round < 2; round++) {
        await Promise.all(contenders.map((each) => each.sendWithWrk(traffic)));
      }
      const measured = await takeTurns(contenders, rounds, (each) =>
        wrk ? each.sendWithWrk(traffic) : each.send(traffic, REQUESTS_A_TURN),
      );
      names.forEach((name, index) => costs[name].push(measured[index] as Cost));
    }
    await Promise.all(contenders.map((each) => each.stop()));
  }
  return results;
}

/** Totals and not medians, since a garbage collection falls in one round and is owed by all. */
async function takeTurns(
  contenders: Contender[],
  rounds: number,
  take: (contender: Contender) => Promise<Turn>,
): Promise<Cost[]> {
  const entries = await Promise.all(
    contenders.map(async (contender) => ({
      contender,
      before: await contender.cpuTime(),
      requests: 0,
      seconds: 0,
    })),
  );
  for (let round = 0; round < rounds; round++) {
    // Whoever has a turn soon after its last one finds the processor's caches warm, so the order is fixed.
    for (const entry of entries) {
      const { requests, seconds } = await take(entry.contender);
      entry.requests += requests;
      entry.seconds += seconds;
    }
  }
  return Promise.all(
    entries.map(async ({ contender, before, requests, seconds }) => {
      const after = await contender.cpuTime();
      const storeCpu = (after.store - before.store) / requests;
      const cpu = (after.server - before.server) / requests + storeCpu;
      return { cpu, storeCpu, elapsed: (seconds * 1e6) / requests };
    }),
  );
}
