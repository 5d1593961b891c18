import type { ExecutionContext } from '@nestjs/common';
import type { ObservableInput } from 'rxjs';
import { isRefusal } from '../core/errors.js';
import { deliver } from '../messaging/delivery.js';
import { callOfMessage, type Message } from '../messaging/message-call.js';
import { transportOf } from '../messaging/transports/index.js';
import type { Handler } from './discovery/handler.js';
import { emissionsOf, withAttempt } from './emissions.js';
import type { StartHandler } from './handler-entry.js';
import { stateOf } from './internals/call-state.js';
import { keepPromise } from './promised-replays.js';
import { refusals } from './refusals.js';

export async function handleMessage(
  engine: Parameters<typeof deliver>[0],
  handler: Handler,
  context: ExecutionContext,
  start: StartHandler,
): Promise<ObservableInput<unknown>> {
  const message = messageOf(context);
  const { transportContext } = message;
  const state = stateOf(context) ?? {};
  const run = withAttempt(start, state);
  const { isEvent } = handler;
  try {
    const outcome = await deliver(engine, handler, {
      context,
      transportContext,
      isEvent,
      call: () => keepPromise(context, handler, callOfMessage(handler, message)),
      handle: emissionsOf(run),
    });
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

export function messageOf(context: ExecutionContext): Message {
  const [payload, transportContext] = context.getArgs<unknown[]>();
  return { payload, context, transportContext };
}
