import { setTimeout as sleep } from 'node:timers/promises';
import { chance } from '../support/random.js';
import { FAULTS, OVERLOAD, type FaultName, type Strike } from './faults.js';
import { now, type Fault } from './history.js';
import { INSTANCES } from './instances.js';
import type { Backend } from './workloads.js';

/** The faults of a round start within this many milliseconds. */
const STAGGER = 600;
/** Longer than a slow handler. */
const TRANSACTION_GRACE = 5000;
/** These can lose a transaction's abort, or each try of its commit. */
const LOSE_ENDINGS = ['one instance cut off', 'cut connections', 'lost commits'];

export interface Round {
  faults: Fault[];
  /** Milliseconds from the end of the last fault to normal service, for each instance. */
  recoveries: number[];
  recoveredAt: number;
  /** Checked after every round, because the next cut or kill would close a transaction that had leaked. */
  leftOpen: string[];
}

/** The faults of each round, dealt from a shuffled deck so that every kind soon has its turn. */
export function* deal(
  seed: string,
  kinds: FaultName[],
  most: number,
): Generator<FaultName[], never> {
  let deck: FaultName[] = [];
  for (let round = 0; ; round++) {
    // The first rounds take three, so that a short run sees every kind.
    const wantsThree = round * 3 < kinds.length || chance(seed, round, 'three') < 0.5;
    const hand = new Set<FaultName>();
    while (hand.size < Math.min(wantsThree ? 3 : 2, most, kinds.length)) {
      if (deck.length === 0) {
        deck = kinds.toSorted((a, b) => chance(seed, round, a) - chance(seed, round, b));
      }
      hand.add(deck.pop()!);
    }
    yield [...hand];
  }
}

export async function playRound(
  system: Omit<Strike, 'draw' | 'length'>,
  hand: FaultName[],
  seed: string,
  [least, most]: number[],
): Promise<Round> {
  const strike = async (name: FaultName): Promise<Fault> => {
    const draw = (purpose: unknown) => chance(seed, name, purpose);
    const lead = hand.includes('overload') ? OVERLOAD.lead : 0;
    if (name !== 'overload') await sleep(lead + draw('start') * STAGGER);
    const from = now();
    await FAULTS[name]({ ...system, draw, length: least + draw('length') * (most - least) });
    return { name, from, to: now() };
  };
  const faults = await Promise.all(hand.map(strike));
  const recoveries = await Promise.all(
    INSTANCES.map((instance) => system.instances.timeRecovery(instance)),
  );
  const recoveredAt = now();
  return { faults, recoveries, recoveredAt, leftOpen: await findLeftOpen(system.backend) };
}

/** The most faults that were in force at one moment. */
export function countOverlap({ faults }: Round): number {
  const inForceAt = (time: number) => faults.filter(({ from, to }) => from <= time && time < to);
  return Math.max(...faults.map(({ from }) => inForceAt(from).length));
}

/** The transactions that are open now, and do not end soon. */
export async function findLeftOpen({ ledger }: Backend): Promise<string[]> {
  if (!ledger) return [];
  let open = await ledger.listOpenTransactions();
  for (const limit = now() + TRANSACTION_GRACE; open.length > 0 && now() < limit;) {
    // MySQL refreshes its list only after 100 ms in which nobody has read it.
    await sleep(200);
    const still = await ledger.listOpenTransactions();
    open = open.filter((id) => still.includes(id));
  }
  return open;
}

/** Where a transaction outlives its connection, one whose ending was lost is no leak. */
export function countLeaks(rounds: Round[], atEnd: string[], { ledger }: Backend): number {
  const mayOrphan = ({ faults }: Round) =>
    ledger?.orphanLifetime && faults.some(({ name }) => LOSE_ENDINGS.includes(name));
  const orphans = rounds.filter(mayOrphan).flatMap(({ leftOpen }) => leftOpen);
  const all = new Set([...rounds.flatMap(({ leftOpen }) => leftOpen), ...atEnd]);
  return [...all].filter((id) => !orphans.includes(id)).length;
}
