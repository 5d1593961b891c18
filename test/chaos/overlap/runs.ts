import type { Evidence, KeyLine, StoreLine } from './evidence.js';
import type { Exit } from './faults.js';
import type { Stamp } from './journal.js';
import { LEASE, RELEASES, type Release } from './settings.js';

/** One run of the handler, and what the store told its process. */
export interface Run {
  attempt: string;
  release: Release;
  start: Stamp;
  takeover: boolean;
  /** Absent if the handler ran without one. */
  claim?: StoreLine;
  /** Every store call with that claim's token. */
  calls: StoreLine[];
  effectAt?: number;
  endedAt: number;
  /** When the store first acknowledged its result, or its mark of "done". */
  recordedAt?: number;
  /** How its process ended, then or much later. */
  exit?: Exit;
}

export function storeLinesIn(lines: KeyLine[]): StoreLine[] {
  return lines.filter((line) => 'token' in line);
}

export function isGranted(call: StoreLine['call']): (line: StoreLine) => boolean {
  return (line) => line.type === 'granted' && line.call === call;
}

export function runsIn(lines: KeyLine[], { exits }: Evidence): Run[] {
  const handlerLines = lines.filter((line) => 'attempt' in line);
  const storeLines = storeLinesIn(lines);
  const used = new Set<string>();

  return handlerLines
    .filter(({ type }) => type === 'start')
    .map((start) => {
      const { attempt, pid, instance, at } = start;
      const timeOf = (type: string) =>
        handlerLines.find((line) => line.attempt === attempt && line.type === type)?.at;
      const claim = storeLines
        .filter(isGranted('claim'))
        .findLast((line) => line.pid === pid && line.at <= at && !used.has(line.token));
      if (claim) used.add(claim.token);
      const calls = storeLines.filter(({ token }) => token === claim?.token);
      const exit = exits.find((each) => each.instance === instance && each.to >= at);
      return {
        attempt,
        release: RELEASES[instance],
        start,
        takeover: start.takeover === true,
        claim,
        calls,
        effectAt: timeOf('effect'),
        endedAt: timeOf('end') ?? exit?.to ?? Infinity,
        recordedAt: calls.find(isGranted('complete'))?.at,
        exit,
      };
    });
}

/** The earliest time at which a run's lease could lapse, by what the store had granted it by `time`. */
export function leaseEnd({ calls }: Run, time: number): number {
  const grants = calls.filter(
    ({ type, call, at }) => type === 'granted' && call !== 'complete' && at <= time,
  );
  return Math.max(...grants.map(({ sentAt }) => sentAt)) + LEASE;
}
