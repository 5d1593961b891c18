import type { Evidence, Exit, Line, Stamp, StoreLine } from './history.js';

/** One run of the handler, and what the store told its process. */
export interface Run {
  attempt: string;
  start: Stamp;
  takeover: boolean;
  /** Absent if the handler ran without one. */
  claim?: StoreLine;
  /** When it asked for its claim, or else started. */
  askedAt: number;
  /** Every store call with that claim's token. */
  calls: StoreLine[];
  hasEffect: boolean;
  endedAt: number;
  threw?: number;
  /** When the store first acknowledged its result, or its mark of "done". */
  recordedAt?: number;
  /** How its process ended, then or much later. */
  exit?: Exit;
}

export function isGranted(call: StoreLine['call']): (line: StoreLine) => boolean {
  return (line) => line.type === 'granted' && line.call === call;
}

export function findRuns(lines: Line[], { exits }: Evidence): Run[] {
  const handlerLines = lines.filter((line) => 'attempt' in line);
  const storeLines = lines.filter((line) => 'token' in line);
  const used = new Set<string>();

  return handlerLines
    .filter(({ type }) => type === 'start')
    .map((start) => {
      const { attempt, pid, at } = start;
      const own = (type: string) =>
        handlerLines.find((line) => line.attempt === attempt && line.type === type);
      const claim = storeLines
        .filter(isGranted('claim'))
        .findLast((line) => line.pid === pid && line.at <= at && !used.has(line.token));
      if (claim) used.add(claim.token);
      const calls = storeLines.filter(({ token }) => token === claim?.token);
      const exit = findExit(exits, start);
      return {
        attempt,
        start,
        takeover: start.takeover === true,
        claim,
        askedAt: claim?.sentAt ?? at,
        calls,
        hasEffect: own('effect') !== undefined,
        endedAt: own('end')?.at ?? exit?.to ?? Infinity,
        threw: own('end')?.threw,
        recordedAt: calls.find(isGranted('complete'))?.at,
        exit,
      };
    });
}

/** How the process that wrote this note ended. */
export function findExit(exits: Exit[], { instance, at }: Stamp): Exit | undefined {
  return exits.find((each) => each.instance === instance && each.to >= at);
}

/** The earliest time at which a run's lease could lapse, by what the store had granted it by `time`. */
export function leaseEnd({ calls }: Run, time: number, lease: number): number {
  const grants = calls.filter(
    ({ type, call, at }) => type === 'granted' && call !== 'complete' && at <= time,
  );
  return Math.max(...grants.map(({ sentAt }) => sentAt)) + lease;
}

export function hasFailedWrite({ calls }: Run): boolean {
  return calls.some(({ call, type }) => call === 'complete' && type !== 'granted');
}
