import type { Operation } from '../history.js';
import type { Verdict } from './checker.js';
import { hasReturned, type Memory } from './memory.js';
import { REQUIRED_FACTOR } from './overload.js';
import { mostAtOnce, type Round } from './rounds.js';
import { RELEASES, type Release, type Result } from './settings.js';

/** What one run measured. */
export interface Figures extends Verdict, Counts {
  seconds: number;
  rounds: Round[];
  /** New keys a second that the throttled store can serve. */
  capacity: number;
  memory: Memory;
}

export interface Counts {
  keys: number;
  requests: number;
  /** By status, and for a 410 by code. */
  outcomes: Map<string, number>;
  /** Replays of one release's result by the other, by the release that made the result. */
  crossings: Record<Release, number>;
}

export function count(operations: Operation[]): Counts {
  const outcomes = new Map<string, number>();
  const counts = {
    keys: operations.length,
    requests: 0,
    outcomes,
    crossings: { current: 0, first: 0 },
  };
  for (const { exchanges } of operations) {
    for (const { outcome, code, isReplay, body, instance } of exchanges) {
      const name = code ?? (outcome === 201 && isReplay ? 'replay' : `${outcome}`);
      outcomes.set(name, (outcomes.get(name) ?? 0) + 1);
      counts.requests++;
      if (!isReplay || !body) continue;
      const { release } = JSON.parse(body) as Result;
      if (release !== RELEASES[instance!]) counts.crossings[release]++;
    }
  }
  return counts;
}

/** Why the run fails: for harm, or because it has not tested what it claims to. `size` is the least number of requests. */
export function failuresOf(figures: Figures, size: number): string[] {
  const { findings, rounds, capacity, crossings, outcomes, requests } = figures;
  const successes = (outcomes.get('201') ?? 0) + (outcomes.get('replay') ?? 0);
  const failures = {
    'Memory did not return to its base.': !hasReturned(figures.memory),
    'No result of the first release was replayed by the current one.': crossings.first === 0,
    'No result of the current release was replayed by the first one.': crossings.current === 0,
    'No faults overlapped.': rounds.every((round) => mostAtOnce(round) < 2),
    'The load never reached twice the capacity.': !rounds.some(
      ({ overload }) => overload && overload.offered >= REQUIRED_FACTOR * capacity,
    ),
    'There were too few requests.': requests < size,
    'Most requests were turned away.': size > 0 && successes <= requests / 2,
  };
  return [
    ...[...findings]
      .filter(([, keys]) => keys > 0)
      .map(([name, keys]) => `Found ${name}: ${keys}.`),
    ...Object.keys(failures).filter((failure) => failures[failure]),
  ];
}
