// Without a transaction, work can run twice. These are the only reasons for which it may.
import { TAKEOVER_DELAY, isNotKept, LATE, overlaps, STORE_TIMEOUT } from './history.js';
import type { Evidence, Exchange, Operation, Result, StoreLine } from './history.js';
import { hasFailedWrite, isGranted, leaseEnd, type Run } from './runs.js';

/** The holder had its effect and lost the key to the taker, whose run had one too. */
export interface Repeat {
  cause:
    | 'Holder killed'
    | 'Holder paused'
    | 'Holder shut down without its store'
    | 'Taker had seen no failure'
    | 'Failure outlasted the delay';
  /** Whether clients heard both results. */
  hasSecondAnswer?: boolean;
}

/** A holder that can reach the store again has written within this time: a second's backoff, and a late call. */
const CATCH_UP = 2500;
/** For clocks, and for the time between an event and its note. */
const SLACK = 100;

export function examineRepeats(
  { id, rejectsAbandoned, exchanges }: Operation,
  runs: Run[],
  evidence: Evidence,
): { findings: string[]; repeats: Repeat[] } {
  const findings: string[] = [];
  const repeats: Repeat[] = [];
  const storeLines = (evidence.lines.get(id) ?? []).filter((line) => 'token' in line);
  // A process that was paused learns of its claim late, but the first claim is the one that saw no takeover.
  const effects = runs
    .filter(({ hasEffect }) => hasEffect)
    .sort((a, b) => Number(a.takeover) - Number(b.takeover) || a.askedAt - b.askedAt);
  const answers = [...new Set(exchanges.flatMap(({ body }) => body ?? []))].map((body) =>
    effects.find(({ attempt }) => attempt === (JSON.parse(body) as Result).attempt),
  );
  const answered = effects.filter((run) => answers.includes(run));

  if (answers.includes(undefined) || (exchanges.some(isNotKept) && effects.length === 0)) {
    findings.push('no effect');
  }
  const recordedAt = storeLines.find(isGranted('complete'))?.at ?? Infinity;
  if (runs.some(({ askedAt }) => askedAt > recordedAt)) findings.push('rerun after record');

  const claims = storeLines.filter(({ call }) => call === 'claim');
  for (const [index, holder] of effects.slice(0, -1).entries()) {
    const repeat = rejectsAbandoned
      ? "the route is under 'reject'"
      : explain(holder, effects[index + 1], claims, evidence);
    if (typeof repeat === 'string') findings.push(`second effect: ${repeat}`);
    else repeats.push({ ...repeat, hasSecondAnswer: answered.slice(0, -1).includes(holder) });
  }

  const objection = answers.length > 1 && objectToAnswers(answered, answers.length, evidence);
  if (objection) findings.push(`second answer: ${objection}`);
  if (answered.some((run) => answeredOnLapsedLease(run, exchanges, evidence))) {
    findings.push('success after a lapsed lease');
  }
  return { findings, repeats };
}

/** Why `holder` lost its key before `taker` ran. Gives a text if there is no good reason. */
function explain(
  holder: Run,
  taker: Run,
  claims: StoreLine[],
  evidence: Evidence,
): Repeat | string {
  const { lease, faults } = evidence;
  const [held, taken] = [holder.claim, taker.claim];
  if (!held || !taken) return 'a run had no claim';
  if (!taker.takeover) return 'the second run saw no takeover';
  if (taken.at < leaseEnd(holder, taken.at, lease) - SLACK) return 'the lease still held';
  const hasOutlasted = taken.at - claims[0].sentAt >= TAKEOVER_DELAY.perKey;
  if (!hasOutlasted && hasJustSeenFailure(taker, evidence)) return 'the taker did not wait';
  const heldUntil = Math.min(taken.at, holder.exit?.to ?? Infinity);
  if (!faults.some((fault) => overlaps(fault, held.sentAt, heldUntil))) return 'there was no fault';

  // The key may have gone first to an attempt that had no effect.
  const rivals = claims.filter(
    ({ token, at, sentAt }) =>
      token !== held.token && at > held.sentAt + lease && sentAt < taken.sentAt,
  );
  for (const rival of [taken, ...rivals]) {
    const cause = findCause(holder, rival, hasOutlasted, evidence);
    if (cause) return { cause };
  }
  return 'the holder could have written';
}

function findCause(
  holder: Run,
  rival: StoreLine,
  hasOutlasted: boolean,
  evidence: Evidence,
): Repeat['cause'] | undefined {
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
    return wasFailingAround(exit.to, exit.to) ? 'Holder shut down without its store' : undefined;
  }

  const stall = longestStall(evidence, start.instance, rival.sentAt - CATCH_UP, rival.at);
  if (stall >= evidence.lease / 2) return 'Holder paused';
  if (!wasFailingAround(rival.sentAt, rival.at)) return undefined;
  return hasOutlasted ? 'Failure outlasted the delay' : 'Taker had seen no failure';
}

/** Counts only what the library must have taken for a failure, which a stall or a rejected renewal is not. */
function hasJustSeenFailure({ start, claim }: Run, evidence: Evidence): boolean {
  return (evidence.failures.get(start.pid) ?? []).some(({ type, call, sentAt, at }) => {
    if (at >= claim!.at || at <= start.at - TAKEOVER_DELAY.afterFailure + LATE) return false;
    if (type === 'rejected') return call !== 'renew';
    return longestStall(evidence, start.instance, sentAt, at) === 0;
  });
}

export function longestStall(
  { stalls }: Evidence,
  instance: number,
  from: number,
  to: number,
): number {
  const found = stalls.filter((stall) => stall.instance === instance && overlaps(stall, from, to));
  return Math.max(0, ...found.map((stall) => stall.to - stall.from));
}

/** A key may have several answers only if all but one were given while their write was failing. */
function objectToAnswers(answered: Run[], answers: number, { lease }: Evidence) {
  // A process that ends while its write is under way notes nothing.
  const endedWriting = ({ calls, recordedAt, exit }: Run) =>
    !recordedAt && exit !== undefined && exit.from < (calls.at(-1)?.at ?? 0) + lease;
  const untroubled = answered.filter((run) => !hasFailedWrite(run) && !endedWriting(run));

  if (answers > answered.length) return 'one run gave different bytes';
  if (answered.filter(({ recordedAt }) => recordedAt).length > 1) return 'both were recorded';
  if (untroubled.length > 1) return 'no write had failed';
}

/** An app may answer without a record only while it knows that its lease holds. */
function answeredOnLapsedLease(run: Run, exchanges: Exchange[], { lease }: Evidence): boolean {
  const answer = exchanges.find(({ body, isReplay }) => !isReplay && body?.includes(run.attempt));
  const write = run.calls.find(({ call }) => call === 'complete');
  if (!answer || !write) return false;
  if (run.recordedAt !== undefined && run.recordedAt <= answer.endedAt) return false;
  const failedAt = Math.min(write.at, write.sentAt + STORE_TIMEOUT, answer.endedAt);
  return failedAt > leaseEnd(run, answer.endedAt, lease);
}
