import { expect, it } from '@jest/globals';
import { decideOutcome, type Decision, type RequestFacts } from '../../lib/http/outcome.js';

const cacheable = (status) => status < 500;
const returned = (status = 201, value: unknown = 'value') =>
  ({ kind: 'returned', status, value }) as const;
const nothingReturned = { kind: 'returned', status: 201 } as const;
const threwHttpError = (status) => ({ kind: 'threwHttpError', status }) as const;
const failed = { kind: 'threw' } as const;
const byNest = (status, more = {}) => ({
  status,
  isWhole: true,
  byHandler: false,
  isEarly: false,
  ...more,
});
const byHandler = (status, more = {}) => byNest(status, { byHandler: true, ...more });
const [broken, early] = [{ isWhole: false }, { isEarly: true }];
const [manual, passthrough] = [{ style: 'manualResponse' }, { style: 'passthrough' }] as const;
const free = (status?: number) => ({ keep: 'nothing', status }) as const;

const CASES: [string, Partial<RequestFacts>, Decision['keep'] | Decision][] = [
  ['returns, and Nest sends it', { ending: returned(), response: byNest(201) }, 'response'],
  ['returns a redirect', { ending: returned(), response: byNest(303) }, 'response'],
  ['returns with a 402 set', { ending: returned(402), response: byNest(402) }, 'response'],
  ['returns with a 503 set', { ending: returned(503), response: byNest(503) }, free(503)],
  [
    'returns with a 503 set, which an interceptor makes a 200',
    { ending: returned(503), response: byNest(200) },
    free(503),
  ],
  ['returns, and nothing is sent', { ending: returned() }, 'value'],
  ['returns, and an interceptor fails', { ending: returned(), response: byNest(500) }, 'value'],
  [
    'returns, and an interceptor gives a 404',
    { ending: returned(), response: byNest(404) },
    'value',
  ],
  [
    'returns, and the response breaks',
    { ending: returned(), response: byNest(201, broken) },
    'value',
  ],
  ['owns the response, and sends none', { ...manual, ending: nothingReturned }, 'done'],

  ['sends a 201 and still runs', { ...manual, response: byHandler(201) }, 'response'],
  [
    'sends a 201 and then throws',
    { ...manual, ending: failed, response: byHandler(201) },
    'response',
  ],
  ['sends half of a 200', { ...manual, ending: failed, response: byHandler(200, broken) }, 'done'],
  ['sends a 500', { ...manual, ending: nothingReturned, response: byHandler(500) }, free(500)],
  [
    'sends a 500 and returns nothing',
    { ...passthrough, ending: nothingReturned, response: byHandler(500) },
    free(500),
  ],
  [
    'returns a value after a 503 went out',
    { ...passthrough, ending: returned(), response: byHandler(503, early) },
    'value',
  ],
  [
    'returns nothing after a 503 went out',
    { ...passthrough, ending: nothingReturned, response: byHandler(503, early) },
    'done',
  ],
  [
    'throws after a 503 went out',
    { ...passthrough, ending: failed, response: byHandler(503, early) },
    free(503),
  ],

  [
    'throws a 402, which a filter sends',
    { ending: threwHttpError(402), response: byNest(402) },
    'response',
  ],
  ['throws a 402, and nothing is sent', { ending: threwHttpError(402) }, 'error'],
  [
    'throws a 402, and the filter fails',
    { ending: threwHttpError(402), response: byNest(500) },
    'error',
  ],
  [
    'throws a 503, which a filter makes a 200',
    { ending: threwHttpError(503), response: byNest(200) },
    free(503),
  ],
  ['throws an error of its own', { ending: failed, response: byNest(500) }, free(500)],
  ['throws, and a filter makes it a 402', { ending: failed, response: byNest(402) }, 'response'],
  ['throws, and that 402 breaks', { ending: failed, response: byNest(402, broken) }, 'done'],
  ['throws, and a filter makes it a 200', { ending: failed, response: byNest(200) }, free(500)],
  ['throws, and nothing is sent', { ending: failed }, free(500)],
  ['throws because its client hung up', { ending: { kind: 'threwAtHangUp' } }, 'done'],
  ['is refused by a pipe', { ending: { kind: 'notCounted' }, response: byNest(400) }, free()],
];

it.each(CASES)('a handler that %s', (_name, facts, expected) => {
  expect(decideOutcome({ style: 'returns', ...facts }, cacheable)).toEqual(
    typeof expected === 'string' ? { keep: expected } : expected,
  );
});
