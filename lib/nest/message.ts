import type { ExecutionContext } from '@nestjs/common';
import { lastValueFrom, toArray, type Observable } from 'rxjs';
import type { Attempt } from '../core/engine/attempt.js';
import type { Call } from '../core/engine/call.js';
import type { RunResult } from '../core/engine/executor.js';
import type { IdempotencyRecord } from '../core/engine/record.js';
import type { Handler } from '../core/identity/selectors.js';
import { stateOf } from './internals/call-state.js';

/**
 * Takes a handler that Nest calls through the engine, and gives all that it emitted. It stays
 * subscribed to the handler whatever the interceptors above do. `verify` may fail a run that ended well.
 */
export async function runEmissions(
  handler: Handler,
  call: Call,
  context: ExecutionContext,
  result: Observable<unknown>,
  verify?: (emitted: unknown[]) => void,
): Promise<RunResult<unknown[]>> {
  const { runtime, settings, isEvent } = handler;
  const state = stateOf(context) ?? {};
  const operation = async (attempt: Attempt): Promise<unknown[]> => {
    state.attempt = attempt;
    const emitted = await lastValueFrom(result.pipe(toArray()));
    verify?.(emitted);
    return emitted;
  };

  const { type } = settings;
  const toRecord = (emitted: unknown[]): IdempotencyRecord => {
    const many = !isEvent && emitted.length !== 1;
    // Nobody hears an event's result, so none is kept.
    const record = runtime.executor.values.toRecord(
      call,
      isEvent ? undefined : many ? emitted : emitted[0],
      type,
    );
    return record.kind === 'value' ? { ...record, many } : record;
  };
  const fromValue = (value: unknown, many: boolean): unknown[] =>
    many ? (value as unknown[]) : [value];
  const outcome = await runtime.executor.execute(call, operation, { type, toRecord, fromValue });
  state.isReplay = outcome.replayed;
  return outcome;
}
