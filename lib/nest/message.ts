import type { ExecutionContext } from '@nestjs/common';
import type { ObservableInput } from 'rxjs';
import { isRefusal } from '../core/errors.js';
import { deliver } from '../messaging/delivery.js';
import { transportOf } from '../messaging/transports/index.js';
import type { Handler } from './discovery/handler.js';
import { emissionsOf, withAttempt } from './emissions.js';
import type { StartHandler } from './handler-entry.js';
import { stateOf } from './internals/call-state.js';
import { refusals } from './refusals.js';

export async function handleMessage(
  engine: Parameters<typeof deliver>[0],
  handler: Handler,
  context: ExecutionContext,
  start: StartHandler,
): Promise<ObservableInput<unknown>> {
  const [payload, transportContext] = context.getArgs<unknown[]>();
  const state = stateOf(context) ?? {};
  const run = withAttempt(start, state);
  const { isEvent } = handler;
  try {
    const delivery = { payload, context, transportContext, isEvent, handle: emissionsOf(run) };
    const outcome = await deliver(engine, handler, delivery);
    if ('unprotected' in outcome) return run(outcome.unprotected);
    state.isReplay = outcome.replayed;
    return outcome.value;
  } catch (error) {
    if (!isRefusal(error)) throw error;
    const exception = await transportOf(transportContext).spellRefusal(error);
    // Nobody waits for an event, so an app may drop one that could never be accepted.
    if (error.retryable || !isEvent) refusals.set(context, exception);
    throw exception;
  }
}
