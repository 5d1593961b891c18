import { LEASE } from './app.js';
import type { FollowUpRun, History, Try } from './history.js';
import { UNDO_AFTER } from './shop.js';
import type { Weather } from './world.js';

const hasSucceeded = ({ succeededAt }: Try | FollowUpRun) => succeededAt !== undefined;

/** All that has happened under one key. */
function gather(key: string, history: History) {
  const isOwn = (each: { key: string }) => each.key.startsWith(key);
  const calls = history.calls.filter(isOwn);
  const steps = history.steps.filter(isOwn);
  const runs = history.followUps.filter(isOwn);
  const repairs = history.repairs.filter(isOwn);
  return {
    calls,
    steps,
    runs,
    repairs,
    undos: runs.filter(({ isEvent }) => !isEvent),
    orders: history.ordersOf(key),
    // Its row is written before it starts, and its instance may die in between.
    isPastReturn: steps.some((step) => step.key.endsWith(':ship') && !step.isOlder),
  };
}

type Story = ReturnType<typeof gather>;

export function ofCheckout(key: string, history: History, weather: Weather) {
  const story = gather(key, history);
  const rows = history.rowsLeft.filter((row) => row.key.endsWith(key));
  const always = {
    'every call is answered': story.calls.every(
      ({ answer, connection }) => answer || connection.isClosed,
    ),
    'a follow-up does not run twice at once': !story.runs.some((run) => run.isBesideAnother),
    'only held and done rows are left': rows.every(({ stage }) => /held|done/.test(stage)),
  };
  // `forget` of a key that has its order lets it run again, and that run may be undone.
  const [order] = story.orders;
  const isReopened = history.removals.some(
    (removal) => removal.key.endsWith(key) && removal.at > (order?.succeededAt ?? Infinity),
  );
  // An older instance, or a `resolve` that was cut short, leaves the undos beside the key's record. If that expires
  // before any runner has seen it, nothing says that there was an order.
  const isCutShort = story.repairs.some(({ id, answer }) => id === order?.id && answer !== true);
  const isUnseen = (order?.isOlder || isCutShort) && order.succeededAt! < history.downAt;
  if (isReopened || isUnseen) return always;
  const isHeld = history.listedAsFailed.includes(key) && rows.some(({ stage }) => stage === 'held');
  return { ...always, ...ofOutcome(story, isHeld), ...ofUndos(story, weather) };
}

function ofOutcome(story: Story, isHeld: boolean) {
  const { steps, runs, undos, repairs, orders, isPastReturn } = story;
  const [order] = orders;
  // The provider acts once for each derived key, so only a step's first effect counts.
  const effects = steps.filter(hasSucceeded).sort((a, b) => a.succeededAt! - b.succeededAt!);
  const standing = effects
    .filter((effect) => effect === effects.find(({ key }) => key === effect.key))
    .filter(({ key, succeededAt }) =>
      undos.every((undo) => undo.key !== key || !(undo.succeededAt! > succeededAt!)),
    );
  const unpaidFor = standing.filter(
    ({ key, isOlder, isSlow, isMisled, connection }) =>
      !order?.received?.includes(key) &&
      !key.endsWith(':ship') &&
      // An older instance writes no undo.
      !isOlder &&
      // The undo has waited for `undoAfter`. A later effect is known only to the instance that gets its value.
      !((isSlow && connection.isClosed) || isMisled),
  );
  // An operator, or an older instance, does not say which steps its order has used. So all of them stay.
  const keepsAll = order && (order.isOlder || !order.received);
  // Past the point of no return, `forget` says that the operator has settled the money.
  const isSettled = repairs.some(
    ({ kind, keepSteps, answer }) => kind === 'forget' && !keepSteps && answer !== false,
  );
  const events = runs.filter(({ isEvent }) => isEvent);
  return {
    'a key has one order at most': orders.length <= 1,
    'no undo runs for a step that the order has used':
      !order || undos.every(({ key }) => order.received && !order.received.includes(key)),
    'an order has its charge': (order?.received ?? []).every((key) =>
      effects.some((effect) => effect.key === key),
    ),
    'an order has its event': !order || keepsAll || events.some(hasSucceeded),
    'an event has its order': events.every(({ data }) => data === order?.id),
    'what no order has used is undone, or held past the point of no return':
      unpaidFor.length === 0 || keepsAll || (isPastReturn && (isSettled || (isHeld && !order))),
    'only an operator undoes what has been shipped':
      undos.length === 0 ||
      Boolean(order) ||
      isSettled ||
      repairs.some(({ kind, answer }) => kind === 'cancel' && answer !== false) ||
      !steps.some((step) => step.key.endsWith(':ship') && step.startedAt && mustBeGuarded(step)),
  };
}

/**
 * An older instance writes no row before a step. One that is paused just as the store says that the key is its own
 * starts the step when it wakes. A transactional step has no effect until it commits, together with its undo.
 */
function mustBeGuarded({ isOlder, isMisled, isTransactional }: Try) {
  return !isOlder && !isMisled && !isTransactional;
}

function ofUndos({ calls, steps, runs, undos, orders }: Story, weather: Weather) {
  const closedAt = undos[0]?.startedAt ?? Infinity;
  const starts = steps.filter((step) => step.startedAt && mustBeGuarded(step));
  const firstUndoOf = (name: string) => undos.find(({ key }) => key.endsWith(name));
  const [release, refund] = [firstUndoOf(':reserve'), firstUndoOf(':charge')];
  // An undo with no value waits for its time, and one whose instance is lost waits for its lease. Neither holds up the rest.
  const isInTurn =
    release &&
    refund?.data &&
    !release.key.startsWith('both') &&
    !(weather.mishaps || weather.deaths || weather.pauses || weather.partitions) &&
    steps.some(({ id, answeredAt }) => id === refund.data && answeredAt! < closedAt);
  return {
    'nothing runs after the first undo':
      starts.every(({ startedAt }) => startedAt! < closedAt) &&
      calls.every(({ askedAt, startedAt }) => !startedAt || askedAt < closedAt) &&
      orders.every(({ succeededAt }) => succeededAt! < closedAt),
    // The time counts from the step's row, which is written while the lease holds.
    'an undo with no value waits for undoAfter': undos.every(
      (undo) =>
        undo.data !== undefined ||
        starts.every(
          ({ key, startTime }) =>
            key !== undo.key || undo.startTime >= startTime! + UNDO_AFTER - LEASE,
        ),
    ),
    'steps are undone in reverse order': !isInTurn || refund.startedAt < release.startedAt,
    'a follow-up has a key of its own, the same on each try': runs.every((run) =>
      runs.every((other) => (other.key === run.key) === (other.givenKey === run.givenKey)),
    ),
  };
}
