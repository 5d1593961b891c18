// On Redis, work can run twice. These are the only reasons for which it may.
import { HOLD_BACK } from '../history.js';
import { longestStall, overlaps, type Evidence, type StoreLine } from './evidence.js';
import { leaseEnd, type Run } from './runs.js';
import { LEASE, RELEASES, type Release } from './settings.js';
import { LATE } from './witness.js';

export const CAUSES = [
  'Holder killed',
  'Holder paused',
  'Holder shut down without its store',
  'First release shut down mid-run',
  'First release took over after a failure',
  'Taker had seen no failure',
  'Failure outlasted the hold-back',
] as const;
export type Cause = (typeof CAUSES)[number];

/** The holder had its effect and lost the key to the taker, whose run had one too. */
export interface Repeat {
  cause: Cause;
  holder: Run;
  taker: Release;
  /** The faults in force between the holder's claim and its end or the takeover. */
  faults: string[];
}

/** A holder that can reach the store again has written within this time: a second's backoff, and a late call. */
const CATCH_UP = 2500;
/** For clocks, and for the time between an event and its note. */
const SLACK = 100;

/** Why `holder` lost its key before `next` ran. Gives a text if there is no good reason. */
export function explain(
  holder: Run,
  next: Run,
  claims: StoreLine[],
  evidence: Evidence,
): Repeat | string {
  const [held, taken] = [holder.claim, next.claim];
  if (!held || !taken) return 'a run had no claim';
  if (!next.takeover) return 'the second run saw no takeover';
  if (taken.at < leaseEnd(holder, taken.at) - SLACK) return 'the lease still held';
  const hasOutlasted = taken.at - claims[0].sentAt >= HOLD_BACK.perKey;
  if (next.release === 'current' && !hasOutlasted && hasJustSeenFailure(next, evidence)) {
    return 'the taker did not hold back';
  }
  const faults = faultsBetween(
    held.sentAt,
    Math.min(taken.at, holder.exit?.to ?? Infinity),
    evidence,
  );
  if (faults.length === 0) return 'there was no fault';

  // The key may have gone first to an attempt that had no effect.
  const rivals = claims.filter(
    ({ token, at, sentAt }) =>
      token !== held.token && at > held.sentAt + LEASE && sentAt < taken.sentAt,
  );
  for (const rival of [taken, ...rivals]) {
    const cause = causeOf(holder, rival, hasOutlasted, evidence);
    if (cause) return { cause, holder, taker: RELEASES[rival.instance], faults };
  }
  return 'the holder could have written';
}

/** Those in force, or else those that the apps had yet to recover from. */
function faultsBetween(from: number, to: number, { faults, aftermaths }: Evidence): string[] {
  const [inForce, recent] = [faults, aftermaths].map((list) =>
    list.filter((fault) => overlaps(fault, from, to)),
  );
  return [...new Set((inForce.length > 0 ? inForce : recent).map(({ name }) => name))].sort();
}

function causeOf(
  holder: Run,
  rival: StoreLine,
  hasOutlasted: boolean,
  evidence: Evidence,
): Cause | undefined {
  const { exit, start } = holder;
  const failures = evidence.failures.get(start.pid) ?? [];
  const wasFailingAround = (from: number, to: number) =>
    failures.some(({ sentAt, at }) => sentAt <= to && at >= from - CATCH_UP);

  if (exit?.wasKilled && exit.from <= rival.at) {
    // A kill is no excuse for a result that the holder had long stopped trying to write.
    const lastSign = Math.max(holder.endedAt, ...holder.calls.map(({ at }) => at));
    const wasStalled = longestStall(evidence, start.instance, exit.from - CATCH_UP, exit.from) > 0;
    const wasTrying = exit.from <= lastSign + CATCH_UP || wasFailingAround(exit.from, exit.from);
    return wasTrying || wasStalled ? 'Holder killed' : undefined;
  }
  if (exit && exit.to <= rival.at) {
    if (wasFailingAround(exit.to, exit.to)) return 'Holder shut down without its store';
    return holder.release === 'first' ? 'First release shut down mid-run' : undefined;
  }

  const stall = longestStall(evidence, start.instance, rival.sentAt - CATCH_UP, rival.at);
  if (stall >= LEASE / 2) return 'Holder paused';
  if (!wasFailingAround(rival.sentAt, rival.at)) return undefined;
  if (RELEASES[rival.instance] === 'first') return 'First release took over after a failure';
  return hasOutlasted ? 'Failure outlasted the hold-back' : 'Taker had seen no failure';
}

/** Counts only what the library must have taken for a failure, which a stall or a rejected renewal is not. */
function hasJustSeenFailure({ start, claim }: Run, evidence: Evidence): boolean {
  return (evidence.failures.get(start.pid) ?? []).some(({ type, call, sentAt, at }) => {
    if (at >= claim!.at || at <= start.at - HOLD_BACK.afterFailure + LATE) return false;
    if (type === 'rejected') return call !== 'renew';
    return longestStall(evidence, start.instance, sentAt, at) === 0;
  });
}
