// With a transaction and follow-ups, no fault excuses a second effect, or half of one.
import { isDeepStrictEqual } from 'node:util';
import { isNotKept, isUndone, LATE } from './history.js';
import type { Evidence, Line, Operation, Result } from './history.js';
import { longestStall } from './repeats.js';
import { findExit, type Run } from './runs.js';

const hasSoldOut = ({ threw }: Run) => threw === 409;

/** Says of each rule whether the key breaks it. `counts` are what happened to it within the rules. */
export function examineCheckout({ id, exchanges }: Operation, runs: Run[], evidence: Evidence) {
  const { undoAfter, ...found } = evidence.checkouts!;
  const [orders, charges] = [found.orders.get(id) ?? [], found.charges.get(id) ?? []];
  const lines = evidence.lines.get(id) ?? [];
  const kept = charges.filter(({ refunds }) => refunds === 0);
  const events = lines.filter((line) => 'stepKey' in line).filter(({ type }) => type === 'event');
  const bodies = [...new Set(exchanges.flatMap(({ body }) => body ?? []))];
  const isTrue = (body: string) =>
    orders.some((order) => isDeepStrictEqual({ ...order }, (JSON.parse(body) as Result).receipt));
  const undone = exchanges.filter(isUndone);
  const wasRefused = undone.length > 0 || exchanges.some(({ outcome }) => outcome === 'sold out');
  const undoFrom = Math.min(...runs.map((run) => run.start.at + (hasSoldOut(run) ? 0 : undoAfter)));
  const overlaps = findOverlaps(lines, evidence);

  const rules = {
    'two or more orders': orders.length > 1,
    'two or more charges': charges.length > 1,
    'two or more refunds': charges.some(({ refunds }) => refunds > 1),
    'unpaid order': orders.some((order) => !kept.some((charge) => charge.id === order.charge)),
    'charge without an order': orders.length === 0 && kept.length > 0,
    'no event': orders.length > 0 && events.length === 0,
    // The queue drops a job whose id it has.
    'two or more events': new Set(events.map(({ key }) => key)).size > 1,
    'event without its order': events.some(({ orderId }) => !orders.some((o) => o.id === orderId)),
    'two answers': bodies.length > 1,
    'wrong receipt': !bodies.every(isTrue) || (orders.length === 0 && exchanges.some(isNotKept)),
    'order despite a refusal': orders.length > 0 && wasRefused,
    'undone too soon': undone.some(({ endedAt }) => endedAt < undoFrom),
    'follow-up ran twice at once': overlaps.includes(undefined),
  };
  const counts = {
    order: orders.length > 0,
    'never charged': charges.length === 0,
    'client got IDEMPOTENCY_UNDONE': undone.length > 0,
    [`refund: ${explainRefund(runs, evidence)}`]: kept.length < charges.length,
    'follow-up overlapped: paused': overlaps.includes('paused'),
    'follow-up overlapped: cut off': overlaps.includes('cut off'),
  };
  return { rules, counts };
}

/** By how the key's last run ended. */
function explainRefund(runs: Run[], evidence: Evidence): string {
  const last = runs.at(-1);
  if (!last || runs.some(hasSoldOut)) return 'sold out';
  const { start, endedAt, exit, threw } = last;
  if (threw) return 'handler threw';
  if (exit?.wasKilled && exit.from <= endedAt + LATE) return 'killed';
  const stall = longestStall(evidence, start.instance, start.at, endedAt + LATE);
  return stall >= evidence.lease / 2 ? 'paused' : 'database failed';
}

/** For each try of a follow-up that began during another: why that one had lost its lease, if it had. */
function findOverlaps(lines: Line[], evidence: Evidence): ('paused' | 'cut off' | undefined)[] {
  const { lease, exits, failures } = evidence;
  const notes = lines.filter((line) => 'stepKey' in line);
  const starts = notes.filter(({ type }) => type === 'follow-up start');

  return starts.flatMap((first, index) => {
    const end = notes.find(({ type, run }) => type === 'follow-up end' && run === first.run);
    const exit = findExit(exits, first);
    const endedAt = end?.at ?? (exit?.wasKilled ? exit.from : exit?.to) ?? Infinity;
    const rivals = starts
      .slice(index + 1)
      .filter(({ key, at }) => key === first.key && at < endedAt);
    return rivals.map(({ instance, at }) => {
      // An instance that was paused may note its start after that of the try which took over.
      const stalls = [first.instance, instance].map((each) =>
        longestStall(evidence, each, first.at, at),
      );
      if (Math.max(...stalls) >= lease / 2) return 'paused';
      const wasFailing = failures
        .get(first.pid)
        ?.some((call) => call.at >= at - lease && call.sentAt <= at);
      // A try starts with at least half of its lease.
      return wasFailing && at - first.at >= lease / 2 ? 'cut off' : undefined;
    });
  });
}
