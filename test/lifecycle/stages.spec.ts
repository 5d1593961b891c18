import { readFileSync } from 'node:fs';
import { expect, it } from '@jest/globals';
import {
  START,
  transition,
  type RequestEvent,
  type RequestState,
} from '../../lib/http/lifecycle.js';

const began = (status, mayBeTimeout = false) =>
  ({ type: 'response-began', status, mayBeTimeout, isBeforeHandler: false }) as const;

const EVENTS: RequestEvent[] = [
  ...(['working', 'replayed', 'refused', 'unprotected'] as const).map(
    (to) => ({ type: 'admitted', to }) as const,
  ),
  { type: 'handler-ended', ending: { kind: 'returned', status: 201 } },
  { type: 'handler-ended', ending: { kind: 'threw' } },
  ...[false, true].map((failed) => ({ type: 'caller-stopped-waiting', failed }) as const),
  began(201),
  began(503, true),
  ...[false, true].map((isCacheable) => ({ type: 'response-ended', isCacheable }) as const),
  ...(['retried', 'response-sent', 'hang-up', 'wait-over', 'stored'] as const).map((type) => ({
    type,
  })),
];

/** Whether the app and Node can produce this event in this state. */
function isPossible({ stage, author }: RequestState, { type }: RequestEvent) {
  if (type === 'response-began') return !author;
  if (type === 'response-ended') {
    return ['handler', 'framework'].includes(author ?? '') && stage !== 'answered';
  }
  if (type === 'response-sent') {
    return stage === 'answered' || ['other', 'unknown'].includes(author ?? '');
  }
  return type !== 'wait-over' || stage === 'lingering';
}

function reachableMoves() {
  const moves: { from: RequestState; event: RequestEvent; to: RequestState }[] = [];
  for (const style of ['returns', 'passthrough', 'manualResponse'] as const) {
    const states = new Map([['', START]]);
    for (const from of states.values()) {
      for (const event of EVENTS.filter((each) => isPossible(from, each))) {
        const to = transition(from, event, style);
        states.set(JSON.stringify(to, Object.keys({ ...to, ...to.ending }).sort()), to);
        if (to.stage !== from.stage) moves.push({ from, event, to });
      }
    }
  }
  return moves;
}

it('the diagram in the manual has every move between stages, and no other', () => {
  const drawn = readFileSync('docs/reference/architecture.md', 'utf8').matchAll(
    /^ +(\w+ --> \w+):/gm,
  );
  const moves = reachableMoves().map(({ from, to }) => `${from.stage} --> ${to.stage}`);
  expect(Array.from(drawn, ([, move]) => move).sort()).toEqual([...new Set(moves)].sort());
});

it('a running handler keeps its key until it has sent a cacheable response', () => {
  const causes = reachableMoves()
    .filter(({ to }) => to.stage === 'recording' && !to.ending)
    .map(({ event }) => JSON.stringify(event));
  expect([...new Set(causes)]).toEqual(['{"type":"response-ended","isCacheable":true}']);
});
