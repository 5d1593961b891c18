import { setTimeout as sleep } from 'node:timers/promises';
import { chance } from '../../support/random.js';
import { now, type Fault } from '../history.js';
import type { Faults } from './faults.js';
import { LEAD, type Overload } from './overload.js';
import { timeToRecover } from './recovery.js';

/** The faults of a round start within this many milliseconds, which is less than any of them lasts. */
const STAGGER = 600;

export interface Round {
  faults: Fault[];
  overload?: Overload;
  /** Milliseconds from the end of the last fault to normal service, for each instance. */
  recoveries: number[];
  recoveredAt: number;
}

export interface RoundPlan {
  seed: string;
  number: number;
  names: string[];
  overload?: () => Promise<Overload>;
}

export async function playRound(
  { seed, number, names, overload }: RoundPlan,
  { kinds }: Faults,
  ports: number[],
): Promise<Round> {
  const faults: Fault[] = [];
  const timed = async <T>(name: string, action: () => Promise<T>): Promise<T> => {
    const from = now();
    return action().finally(() => faults.push({ name, from, to: now() }));
  };
  const strike = async (name: string) => {
    const draw = (purpose: string) => chance(seed, number, name, purpose);
    await sleep((overload ? LEAD : 0) + draw('start') * STAGGER);
    await timed(name, () => kinds[name](draw));
  };

  const [load] = await Promise.all([overload && timed('overload', overload), ...names.map(strike)]);
  const recoveries = await Promise.all(ports.map(timeToRecover));
  return { faults, overload: load, recoveries, recoveredAt: now() };
}

/** The most faults that were in force at one moment, overload aside. */
export function mostAtOnce(round: Round): number {
  const faults = round.faults.filter(({ name }) => name !== 'overload');
  const inForceAt = (time: number) => faults.filter(({ from, to }) => from <= time && time < to);
  return Math.max(...faults.map(({ from }) => inForceAt(from).length));
}
