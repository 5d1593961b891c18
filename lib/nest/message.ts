import type { ExecutionContext } from '@nestjs/common';
import { defer, finalize, from, mergeAll, Observable, tap, type ObservableInput } from 'rxjs';
import type { Call } from '../engine/call.js';
import { isRefusal, misuse } from '../errors.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { Runtime } from '../runtime.js';
import { deliver } from '../messaging/delivery.js';
import { buildMessageCall } from '../messaging/message-key.js';
import type { CallerState } from '../messaging/message.js';
import { toTransportError } from '../messaging/transports/transport.js';
import type { Handler } from './discovery/handler.js';
import { emissionsOf, withAttempt } from './emissions.js';
import type { StartHandler } from './handler-entry.js';
import { stateOf } from './internals/call-state.js';
import { takesOnlyPayload } from './internals/metadata.js';
import { keepPromise, promisedReplay } from './promised-replays.js';
import { messageOf, refusals } from './refusals.js';

export function handleMessage(
  runtime: Runtime,
  handler: Handler,
  context: ExecutionContext,
  start: StartHandler,
): Observable<unknown> {
  return defer(() => {
    const { host, name } = handler.member;
    const caller: CallerState = {
      hasStoppedWaiting: false,
      passesOnlyPayload: takesOnlyPayload(host, name),
      isReplayOnly: promisedReplay(context, handler) !== undefined,
    };
    return from(repliesTo(runtime, handler, context, start, caller)).pipe(
      mergeAll(),
      finalize(() => (caller.hasStoppedWaiting = true)),
    );
  });
}

async function repliesTo(
  runtime: Runtime,
  handler: Handler,
  context: ExecutionContext,
  start: StartHandler,
  caller: CallerState,
): Promise<ObservableInput<unknown>> {
  const message = messageOf(context, handler.isEvent);
  const state = stateOf(context) ?? {};
  const run = withAttempt(start, state);
  const answer = async (onEmit?: (value: unknown) => void): Promise<ObservableInput<unknown>> => {
    const ending = await deliver(
      runtime,
      handler,
      message,
      {
        context,
        isEvent: handler.isEvent,
        call: () => keepPromise(context, handler, callOfRpc(handler, context, message)),
        handle: emissionsOf(onEmit ? (...given) => run(...given).pipe(tap(onEmit)) : run),
      },
      caller,
    );
    if ('execution' in ending) return run(ending.execution);
    state.isReplay = ending.outcome === 'settled';
    if ('emitted' in ending) return onEmit && !state.isReplay ? [] : ending.emitted;
    // Nobody would hear that the result is gone.
    if (state.isReplay && !message.isAwaited) return [undefined];
    state.isReplay = false;

    const { outcome, error } = ending;
    const exception = isRefusal(error) ? await toTransportError(message, error) : error;
    if (message.mayThrow?.(outcome) === false) return [undefined];
    // Nobody waits for an event, so an app may drop one that could never be accepted.
    if (isRefusal(error) && (error.retryable || message.isAwaited)) {
      refusals.set(context, exception as Error);
    }
    throw exception;
  };

  if (!message.isBidirectional) return answer();
  if (handler.settings.transactional) throw cannotConverse(handler);
  return new Observable((subscriber) => {
    const rest = answer((value) => subscriber.next(value));
    return from(rest).pipe(mergeAll()).subscribe(subscriber);
  });
}

export function callOfRpc(
  handler: Handler,
  context: ExecutionContext,
  message = messageOf(context, handler.isEvent),
): MaybeAsync<Call | undefined> {
  const { payload } = message;
  return buildMessageCall(handler, message, {
    kind: message.isAwaited ? 'request' : 'event',
    inputs: [payload, context],
    whole: payload,
    payloads: [payload],
    pattern: handler.hasManyPatterns ? message.pattern : undefined,
    variant: message.variant,
    context,
  });
}

function cannotConverse({ name }: Handler): Error {
  return misuse(
    `${name} is a bidirectional stream, which would send replies before its commit. ` +
      'Remove transactional from it, and call IdempotencyService.execute() for each message.',
  );
}
