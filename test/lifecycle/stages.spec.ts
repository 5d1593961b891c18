import { readFileSync } from 'node:fs';
import { expect, it } from '@jest/globals';
import {
  START,
  transition,
  type LifecycleEvent,
  type LifecycleState,
} from '../../lib/http/lifecycle.js';
import { decideOutcome } from '../../lib/http/outcome.js';

const began = (status, mayBeTimeout = false) =>
  ({ type: 'response-began', status, mayBeTimeout, isBeforeHandler: false }) as const;

const EVENTS: LifecycleEvent[] = [
  { type: 'handler-ended', ending: { kind: 'returned', status: 201 } },
  { type: 'handler-ended', ending: { kind: 'threw' } },
  ...([undefined, 'timeout', 'error'] as const).map(
    (failure) => ({ type: 'caller-stopped-waiting', failure }) as const,
  ),
  began(201),
  began(503, true),
  ...[false, true].map((isCacheable) => ({ type: 'response-ended', isCacheable }) as const),
  ...(['retried', 'response-sent', 'hang-up', 'response-late', 'handler-crashed'] as const).map(
    (type) => ({
      type,
    }),
  ),
];

/** Whether the app and Node can produce this event in this state. */
function isPossible({ stage, author, ending }: LifecycleState, { type }: LifecycleEvent) {
  // Only a plain handler can crash, and that counts as having returned before it starts.
  if (type === 'handler-crashed') return ending !== undefined;
  if (type === 'response-began') return !author;
  if (type === 'response-ended') {
    return ['handler', 'framework'].includes(author ?? '') && stage !== 'failureSent';
  }
  if (type === 'response-sent') {
    return stage === 'failureSent' || ['other', 'unknown'].includes(author ?? '');
  }
  return type !== 'response-late' || stage === 'awaitingLateResponse';
}

function reachableMoves() {
  const moves: { from: LifecycleState; event: LifecycleEvent; to: LifecycleState }[] = [];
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

it('the diagram in ARCHITECTURE.md has every move between stages, and no other', () => {
  const drawn = readFileSync('ARCHITECTURE.md', 'utf8').matchAll(/^ +(\w+ --> \w+):/gm);
  const moves = reachableMoves().map(({ from, to }) => `${from.stage} --> ${to.stage}`);
  expect(Array.from(drawn, ([, move]) => move).sort()).toEqual([...new Set(moves)].sort());
});

it('a running handler keeps its key until it has sent a cacheable response', () => {
  const causes = reachableMoves()
    .filter(({ to }) => to.stage === 'recording' && !to.ending)
    .map(({ event }) => JSON.stringify(event));
  expect([...new Set(causes)]).toEqual(['{"type":"response-ended","isCacheable":true}']);
});

it('a plain handler that crashes frees its key, and a later hang-up does not make it done', () => {
  const style = 'manualResponse';
  const events: LifecycleEvent[] = [
    { type: 'handler-ended', ending: { kind: 'returned', status: 200 } },
    { type: 'handler-crashed' },
    { type: 'hang-up' },
    { type: 'response-late' },
  ];
  const { stage, ending } = events.reduce((state, event) => transition(state, event, style), START);
  const { keep } = decideOutcome({ style, ending }, (status) => status < 500);
  expect({ stage, keep }).toEqual({ stage: 'recording', keep: 'nothing' });
});
